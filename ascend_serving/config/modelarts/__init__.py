"""The keys and rules that ModelArts and vllm-ascend document."""
