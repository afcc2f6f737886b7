"""This package counts what requests asked for and what the cache gave them."""
