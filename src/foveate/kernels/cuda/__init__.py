"""Sparse attention in CUDA C++ that NVRTC compiles at first use: for Hopper, and for mma.sync."""
