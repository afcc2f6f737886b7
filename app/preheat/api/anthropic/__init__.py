"""Anthropic's Messages API. The types in the `anthropic` SDK are its specification."""
