"""What vLLM's standalone CPU model runner needs on our platform. vLLM 0.35 has no other."""
