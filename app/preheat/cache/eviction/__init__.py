"""These modules decide which pages a full tier gives up."""
