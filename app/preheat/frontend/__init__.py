"""What backends have in common when preheat makes the prompt and reads the reply."""
