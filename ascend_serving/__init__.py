"""A vLLM plugin for Ascend NPUs, with CUDA and CPU fallbacks."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    # Late, so that `ops` and `--help` need no vLLM.
    if name == "LLM":
        return import_module("ascend_serving.engine.llm").LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
