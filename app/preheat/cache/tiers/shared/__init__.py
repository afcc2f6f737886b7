"""The shared tier keeps snapshots in a Valkey server, where every replica can find them."""
