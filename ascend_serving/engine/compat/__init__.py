"""Every patch and private name of vLLM's that we use, and all that differs between its versions."""
