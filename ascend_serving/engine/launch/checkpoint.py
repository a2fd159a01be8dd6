"""What the launch rules need to know of a model, read from its config and not its weights."""

import copy
import json
from functools import partial
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.config import ParallelConfig
from vllm.platforms import current_platform
from vllm.transformers_utils.config import maybe_override_with_speculators
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.transformers_utils.utils import is_cloud_storage, maybe_model_redirect
from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.line import Model
from ascend_serving.config.sources.model import json_files_from
from ascend_serving.engine.launch.chat_prefix import chat_prefix

_ASCEND_QUANT_FILE = "quant_model_description.json"


def read_model(args: Any) -> tuple[Model, int]:
    """The model that will be served, and the draft tokens that each decode may carry."""
    current_platform.pre_register_and_update()
    args = copy.copy(args)
    # Only vllm-ascend knows its quantisation method, and the rules do not depend on it.
    if args.quantization == "ascend":
        args.quantization = None
    # This comes first, since it names ModelScope's faults more plainly than vLLM does.
    _json_source(args.model, args.revision)
    try:
        if not is_cloud_storage(args.model):  # a speculator's checkpoint names the real model
            args.model, args.tokenizer, args.speculative_config = maybe_override_with_speculators(
                model=args.model,
                tokenizer=args.tokenizer,
                trust_remote_code=args.trust_remote_code,
                revision=args.revision,
                vllm_speculative_config=args.speculative_config,
                hf_token=args.hf_token,
            )
        config = args.create_model_config()
        drafts = _draft_tokens(args, config)
    except Exception as error:  # each model's config class has errors of its own
        raise cannot_set_up(args.model, error) from None
    return _describe(args, config), drafts


def cannot_set_up(model: str, error: Exception) -> LaunchError:
    if type(error).__name__ == "AmbiguousGlobalPerLayerAttributeError":  # as with Gemma 4
        return LaunchError(
            f"The model {model} has layers of several shapes, which vLLM 0.23 cannot read from "
            "this release of transformers. Install 'transformers<5.15'."
        )
    return LaunchError(f"The model {model} cannot be set up: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    """vLLM's own refusal, without pydantic's wrapping."""
    details = error.errors() if hasattr(error, "errors") else [{"msg": str(error)}]
    return " ".join(map(_cause, details))


def _cause(detail: dict[str, Any]) -> str:
    field = ".".join(map(str, detail.get("loc", ())))
    return f"{field}: " * bool(field) + detail["msg"].removeprefix("Value error, ")


def _draft_tokens(args: Any, config: Any) -> int:
    given = dict(args.speculative_config or {})
    if stated := args.spec_tokens or given.get("num_speculative_tokens"):
        return max(0, int(stated))
    # The number is then the default of the method or the draft model, whatever the parallelism.
    given.pop("draft_tensor_parallel_size", None)
    args.speculative_config = given or None
    speculation = args.create_speculative_config(config, ParallelConfig())
    return speculation.num_speculative_tokens if speculation else 0


def _describe(args: Any, config: Any) -> Model:
    description = _quant_description(config.model, args.revision)
    takes_images = config.is_multimodal_model and not args.language_model_only
    whole_images = takes_images and (args.disable_chunked_mm_input or config.is_mm_prefix_lm)
    return Model(
        name=args.model,
        family=config.hf_config.model_type,
        max_length=config.max_model_len,
        kv_quantised_by=_kv_quantised_by(description, config),
        quantised_by_role="W8A8_MIX" in description.values(),
        can_chunk=config.is_chunked_prefill_supported,
        whole_images=whole_images,
        hybrid=config.is_hybrid,
        caches_prefixes=config.is_prefix_caching_supported,
        mixture_of_experts=config.is_moe,
        render=None if args.skip_tokenizer_init else partial(chat_prefix, args, config),
    )


def _json_source(model: str, revision: str | None) -> str:
    on_modelscope = envs.VLLM_USE_MODELSCOPE and not is_cloud_storage(model)
    return json_files_from(maybe_model_redirect(model), revision) if on_modelscope else model


def _quant_description(model: str, revision: str | None) -> dict[str, Any]:
    model = _json_source(model, revision)
    path = Path(model, _ASCEND_QUANT_FILE)
    try:
        if path.parent.is_dir():  # vLLM would look on the hub for a file that the folder lacks
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        return dict(get_hf_file_to_dict(_ASCEND_QUANT_FILE, model, revision) or {})
    except (OSError, TypeError, ValueError) as error:
        raise LaunchError(f"{_ASCEND_QUANT_FILE} is damaged ({error}). Fetch it again.") from None


def _kv_quantised_by(description: dict[str, Any], config: Any) -> str | None:
    for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type"):
        if kind := description.get(key):
            return f'"{key}": "{kind}" in {_ASCEND_QUANT_FILE}'
    quantisation = getattr(config.hf_config, "quantization_config", None) or {}
    if resolve_kv_cache_dtype_string("auto", config) != "auto" or quantisation.get(
        "kv_cache_scheme"
    ):
        return "quantization_config in config.json"
    return None
