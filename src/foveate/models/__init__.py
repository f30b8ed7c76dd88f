"""`foveate.apply`, and an adapter for each family of models."""
