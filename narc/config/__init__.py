"""The configuration: TOML and environment to typed settings."""

from narc.config.files import load_checked, read_private_key
from narc.config.loading import load, load_basics, read_secret
from narc.config.settings import Auth, Config, ScaleSet, Target

__all__ = [
    "Auth",
    "Config",
    "ScaleSet",
    "Target",
    "load",
    "load_basics",
    "load_checked",
    "read_private_key",
    "read_secret",
]
