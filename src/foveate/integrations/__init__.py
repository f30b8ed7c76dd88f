"""`foveate.apply`, and what connects each kind of model to the runtime."""
