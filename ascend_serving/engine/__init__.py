"""The vLLM plugin: the config hook, the scheduler adapter, layer ops and the CPU platform."""
