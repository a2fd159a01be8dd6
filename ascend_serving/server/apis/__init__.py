"""What one of vLLM's APIs needs beyond the others."""
