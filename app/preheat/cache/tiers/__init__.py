"""These are the tiers under the device: the host's RAM, the disk, and a Valkey server that replicas share."""
