"""This package turns a conversation into a prompt's tokens, and a reply's tokens into text, reasoning and calls."""
