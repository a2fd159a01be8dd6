"""What vLLM's V1 model runner needs on our platform. It is the runner up to vLLM 0.30."""
