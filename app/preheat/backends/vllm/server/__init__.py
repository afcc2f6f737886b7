"""This package chooses the command line of a vLLM, runs it on a private socket, and calls it."""
