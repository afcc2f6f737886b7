"""These modules are general helpers, which know nothing of the cache, the settings or the engines."""
