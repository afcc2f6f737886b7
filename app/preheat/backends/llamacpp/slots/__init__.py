"""These modules decide which request gets which slot, and when a slot is saved or restored."""
