"""Making videos, and comparing accelerated ones with dense ones."""
