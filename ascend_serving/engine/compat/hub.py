"""vLLM's use of ModelScope, and of a hub's cache when it is offline."""

from typing import Any

from ascend_serving.config.sources.model import not_cached
from ascend_serving.engine.compat.symbol import Symbol

LIST_FILES = Symbol(
    "vllm.transformers_utils.utils:modelscope_list_repo_files(repo_id, revision=, token=)"
)
CACHED_PATH = Symbol("vllm.engine.arg_utils:get_model_path(model, ...)")


def install() -> None:
    LIST_FILES.wrap(_list_files)
    CACHED_PATH.wrap(_cached_path)


def _cached_path(original: Any, model: str, *args: Any, **kwargs: Any) -> Any:
    """Offline, vLLM passes on the hub client's own error for a model that is not in the cache."""
    try:
        return original(model, *args, **kwargs)
    except Exception:  # each client has errors of its own
        raise not_cached(model) from None


def _list_files(original: Any, repo_id: str, *args: Any, **kwargs: Any) -> list[str]:
    """vLLM 0.23 reads each file's "Type", which newer modelscope releases no longer give."""
    try:
        return original(repo_id, *args, **kwargs)
    except KeyError:
        from modelscope.hub.api import HubApi

        api = HubApi()
        api.login(kwargs.get("token"))
        files = api.get_model_files(repo_id, revision=kwargs.get("revision"), recursive=True)
        return [file["Path"] for file in files]
