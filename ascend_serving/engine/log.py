"""The plugin's logger."""

from vllm.logger import init_logger

# Under vLLM's name, so that its log settings apply.
logger = init_logger("vllm.ascend_serving")
