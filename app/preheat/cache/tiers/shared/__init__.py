"""The tier that replicas share, in Valkey."""
