"""Our ops in vLLM's workers."""
