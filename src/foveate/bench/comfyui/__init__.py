"""Benchmarks of the node, through the sampler of a ComfyUI that is imported from its folder."""
