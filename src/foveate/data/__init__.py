"""Clips on disk, and their way to and from the tensors that a model sees."""
