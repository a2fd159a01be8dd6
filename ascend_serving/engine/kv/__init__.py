"""Our say in vLLM's KV cache: eviction, pinned prompts and its size."""
