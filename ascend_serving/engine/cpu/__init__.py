"""A vLLM platform that serves on the CPU from PyPI's CUDA wheel, which has no CPU kernels."""
