"""ComfyUI's video models. ComfyUI is imported only by functions that it calls."""
