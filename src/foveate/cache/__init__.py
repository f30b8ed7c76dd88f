"""What a request stores from one denoising step for later ones."""
