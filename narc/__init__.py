"""narc gives every CI job a fresh machine on a Nomad cluster."""

__version__ = "0.1.0"
