"""Foveate's nodes for ComfyUI. ComfyUI is imported only inside the functions that it calls."""
