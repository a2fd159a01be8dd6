"""vLLM's use of ModelScope."""

from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

LIST_FILES = Symbol(
    "vllm.transformers_utils.utils:modelscope_list_repo_files(repo_id, revision=, token=)",
    optional=True,
)


def mend_modelscope_listing() -> None:
    """vLLM 0.23 reads each file's "Type", which newer modelscope releases no longer give."""
    LIST_FILES.wrap(_list_files)


def _list_files(original: Any, repo_id: str, *args: Any, **kwargs: Any) -> list[str]:
    try:
        return original(repo_id, *args, **kwargs)
    except KeyError:
        from modelscope.hub.api import HubApi

        api = HubApi()
        api.login(kwargs.get("token"))
        files = api.get_model_files(repo_id, revision=kwargs.get("revision"), recursive=True)
        return [file["Path"] for file in files]
