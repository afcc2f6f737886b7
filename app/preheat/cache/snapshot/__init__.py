"""The stored form of a run of pages. docs/snapshot-format.md is its specification."""
