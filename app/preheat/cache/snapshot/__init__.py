"""A snapshot is the stored form of a run of pages, in a file or in Valkey. docs/snapshot-format.md specifies it."""
