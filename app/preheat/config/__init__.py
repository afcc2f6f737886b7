"""This package declares the settings, and loads them from flags, environment variables and a TOML file."""

from preheat.config.settings import DeviceChoice, ModelSettings, Settings, TenantSettings
from preheat.config.sources import load_settings

__all__ = ["DeviceChoice", "ModelSettings", "Settings", "TenantSettings", "load_settings"]
