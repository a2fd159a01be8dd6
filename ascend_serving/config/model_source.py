"""Where a model comes from: a folder, Hugging Face or ModelScope."""

import os
from importlib.util import find_spec

from ascend_serving.config.errors import LaunchError

MODELSCOPE = "VLLM_USE_MODELSCOPE"


def wants_modelscope() -> bool:
    return os.environ.get(MODELSCOPE, "").strip().lower() in ("1", "true")


def require_source(model: str | None) -> None:
    """The faults that can be seen without asking a hub."""
    if wants_modelscope() and find_spec("modelscope") is None:
        raise LaunchError(
            f"{MODELSCOPE} is set, but the modelscope package is not installed. Run "
            f"`pip install modelscope`, or unset {MODELSCOPE} and give the model's folder."
        )
    is_path = model and model.startswith(("/", "./", "../", "~"))
    if model and is_path and not os.path.exists(model):  # noqa: PTH110, SIM102
        if not os.environ.get("VLLM_MODEL_REDIRECT_PATH"):
            raise LaunchError(
                f"The model {model} cannot be set up: there is no such folder. Check its path, "
                "and in a container that it is mounted."
            )
