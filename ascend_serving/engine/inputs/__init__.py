"""What happens to a request in vLLM's input processor: who sent it, and whether it is safe."""
