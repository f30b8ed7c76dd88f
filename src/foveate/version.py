"""The version of Foveate."""

__version__ = "0.1.0"
