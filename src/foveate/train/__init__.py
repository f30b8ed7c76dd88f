"""Training a model on a folder of clips."""
