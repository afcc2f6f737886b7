"""The device tier holds the pages and states that the embedded engine computes on in place."""
