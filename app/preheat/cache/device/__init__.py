"""The device tier holds the pages and checkpoints that the embedded engine computes on in place."""
