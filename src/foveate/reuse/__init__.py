"""Reuse of attention across denoising steps: the error model, the planner and the cache."""
