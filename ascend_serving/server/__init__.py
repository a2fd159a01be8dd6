"""What we add to vLLM's FastAPI app."""
