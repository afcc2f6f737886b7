"""These modules run the llama-server process, with flags and a size that preheat has checked."""
