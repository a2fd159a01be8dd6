"""vLLM's scheduler, run by our policy."""
