"""The index records which prefixes are cached, and finds the longest one for a prompt."""
