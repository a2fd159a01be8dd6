"""Where a model comes from: a folder, Hugging Face or ModelScope."""

import os
from importlib.util import find_spec

from ascend_serving.config.errors import LaunchError

MODELSCOPE = "VLLM_USE_MODELSCOPE"


def wants_modelscope() -> bool:
    return os.environ.get(MODELSCOPE, "").strip().lower() in ("1", "true")


def prepare_modelscope() -> None:
    """Call this before importing vLLM, which would fail there without the package."""
    if not wants_modelscope():
        return
    if find_spec("modelscope") is None:
        raise LaunchError(
            f"{MODELSCOPE} is set, but the modelscope package is not installed. Run "
            f"`pip install modelscope`, or unset {MODELSCOPE} and give the model's folder."
        )
    os.environ[MODELSCOPE] = "True"  # vLLM 0.23 takes 1 for no


def _is_local(model: str) -> bool:
    return os.access(model, os.F_OK)  # Path.exists raises on a name that is too long


def require_folder(model: str) -> None:
    """A name that is written as a path would otherwise be sent to a hub."""
    is_path = model.startswith(("/", "./", "../", "~"))
    if is_path and not _is_local(model) and not os.environ.get("VLLM_MODEL_REDIRECT_PATH"):
        raise LaunchError(
            f"The model {model} cannot be set up: there is no such folder. Check its path, and in "
            "a container that it is mounted."
        )


def not_cached(model: str) -> LaunchError:
    hub = "ModelScope" if wants_modelscope() else "Hugging Face"
    return LaunchError(
        f"{model} is no folder, and {hub}'s cache has no copy of it. HF_HUB_OFFLINE forbids a "
        "download: unset it, or give the model's folder."
    )


def json_files_from(model: str, revision: str | None) -> str:
    """For a name on ModelScope, a folder with its JSON files. Any other model stays as it is.

    Asked for a file that the model lacks, ModelScope's client raises an error that vLLM passes on.
    """
    if not wants_modelscope() or _is_local(model):
        return model
    from huggingface_hub.constants import HF_HUB_OFFLINE
    from modelscope.hub.snapshot_download import snapshot_download

    try:
        return snapshot_download(
            model, revision=revision, allow_file_pattern=["*.json"], local_files_only=HF_HUB_OFFLINE
        )
    except Exception as error:  # its errors differ from release to release
        if HF_HUB_OFFLINE:
            raise not_cached(model) from None
        cause = str(error).partition("\n")[0].rstrip(".")
        raise LaunchError(
            f"ModelScope cannot supply {model}: {cause}. Check the name. With no network, set "
            "HF_HUB_OFFLINE=1 to use the cached copy, or give the model's folder."
        ) from None
