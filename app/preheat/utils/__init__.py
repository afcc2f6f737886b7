"""These modules are plumbing, which knows nothing of caches, tenants' settings or engines."""
