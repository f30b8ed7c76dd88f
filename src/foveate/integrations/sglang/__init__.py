"""The plugin for SGLang Diffusion. It needs only the packages that SGLang itself brings."""
