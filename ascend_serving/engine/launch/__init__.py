"""From a launch line to vLLM's config."""
