"""What must be set before Triton is imported.

pytest loads this as a plugin. `conftest.py` would be too late: the repository is itself a package,
for ComfyUI, and pytest imports that first, which imports Triton.
"""

import os

import torch

# NVRTC reports nothing about a kernel that it finds in the driver's cache.
os.environ["CUDA_CACHE_DISABLE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
