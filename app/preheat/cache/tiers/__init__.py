"""The tiers under the device."""
