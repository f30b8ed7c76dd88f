"""The attention operator and its parts, each with a PyTorch reference."""
