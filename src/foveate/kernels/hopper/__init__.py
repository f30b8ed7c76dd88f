"""Sparse attention for the H100 and H200, in CUDA C++ that NVRTC compiles at first use."""
