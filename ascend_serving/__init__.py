"""A vLLM plugin for Ascend NPUs, with CUDA and CPU fallbacks."""
