"""Requests that pass vLLM's own checks and would then kill its engine, or fail with no cause."""

import copy
from collections.abc import Iterable
from itertools import chain
from typing import Any

from vllm.logger import init_logger
from vllm.utils import length_from_prompt_token_ids_or_embeds

from ascend_serving.engine.compat import seams, worker_seams
from ascend_serving.engine.inputs.numbers import check_numbers
from ascend_serving.engine.launch.resolved import is_switched_on

logger = init_logger("vllm.ascend_serving")


def install() -> None:
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.structured_output import StructuredOutputManager

    seams.wrap(InputProcessor, "process_inputs")(_process_inputs)
    seams.wrap(StructuredOutputManager, "grammar_init")(_start_grammar)
    worker_seams.wrap_grammar_compilation(_compile_grammar)


def _process_inputs(
    original: Any,
    processor: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **more: Any,
) -> Any:
    config = processor.vllm_config
    if not is_switched_on(config):
        return original(processor, request_id, prompt, params, *args, **more)
    _check_bad_words(getattr(params, "bad_words", None) or [], processor.tokenizer)
    request = original(processor, request_id, prompt, params, *args, **more)
    vocabulary = range(config.model_config.get_vocab_size())
    # The placeholders of images and embeddings need not be words of the vocabulary.
    if vocabulary and not request.mm_features and request.prompt_embeds is None:
        _require_known(request.prompt_token_ids, vocabulary, "The prompt")
    if request.sampling_params is not None:
        _check_sampling(request.sampling_params, vocabulary, config)
        _check_min_tokens(request, config.model_config.max_model_len)
        _check_grammar(request.sampling_params, processor)
    check_numbers(request, signed_seeds=processor.use_v2_model_runner)
    return request


def _check_bad_words(words: list[str], tokenizer: Any) -> None:
    for word in words if tokenizer is not None else ():
        if not tokenizer.encode(text=word.lstrip(), add_special_tokens=False):
            raise ValueError(
                f"bad_words has {word!r}, which leaves no token once its leading whitespace is "
                "dropped. Remove it. To ban a blank token, use logit_bias."
            )


def _check_min_tokens(request: Any, max_model_len: int) -> None:
    """vLLM ends no answer short of `min_tokens`, even at the end of the context."""
    prompt = length_from_prompt_token_ids_or_embeds(request.prompt_token_ids, request.prompt_embeds)
    if request.sampling_params.min_tokens > max_model_len - prompt:
        raise ValueError(
            f"The context has room for {max_model_len - prompt} tokens after this prompt, which is "
            "less than min_tokens. Lower it, or shorten the prompt."
        )


def _check_grammar(params: Any, processor: Any) -> None:
    if params.structured_outputs is None:
        return
    if params.structured_outputs.json_object is False:
        raise ValueError(
            "structured_outputs has json_object set to false, so it asks for nothing. "
            "Set it to true, or leave structured_outputs out."
        )
    if params.ignore_eos:  # A grammar accepts nothing after its end, so the answer ends there.
        params.ignore_eos = False
        params.update_from_generation_config(
            processor.generation_config_fields, processor.renderer.get_eos_token_id()
        )


def _check_sampling(params: Any, vocabulary: range, config: Any) -> None:
    _require_known(params.allowed_token_ids or [], vocabulary, "allowed_token_ids")
    _require_known(list(chain(*params.bad_words_token_ids or ())), vocabulary, "bad_words")
    # The model never emits an unknown stop token, but `min_tokens` would index its logits with it.
    params.stop_token_ids = [token for token in params.stop_token_ids if token in vocabulary]
    params.all_stop_token_ids.difference_update(
        [token for token in params.all_stop_token_ids if token not in vocabulary]
    )
    if params.logprob_token_ids is not None and config.speculative_config:
        raise ValueError("logprob_token_ids does not work with speculative decoding. Use logprobs.")


def _require_known(tokens: list[int], vocabulary: range, where: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if token not in vocabulary:
            raise ValueError(
                f"{where} has token id {token}, but this model's go from 0 to {vocabulary[-1]}."
            )


def _start_grammar(original: Any, manager: Any, request: Any) -> None:
    """Compile each grammar with the backend that validated it.

    vLLM picks a backend for each request, but compiles them all with the first request's.
    """
    if not (request.use_structured_output and is_switched_on(manager.vllm_config)):
        original(manager, request)
        return
    by_backend = vars(manager).setdefault("ascend_serving_by_backend", {})
    backend = worker_seams.grammar_backend(request)
    if backend not in by_backend:
        by_backend[backend] = copy.copy(manager)
        by_backend[backend].backend = None
    original(by_backend[backend], request)
    manager.backend = manager.backend or by_backend[backend].backend  # It allocates the masks.
    if _mask_shape(by_backend[backend]) != _mask_shape(manager):
        logger.error("The %s backend's masks do not fit those already in use.", backend)
        request.structured_output_request.grammar = _FailedGrammar()


def _mask_shape(manager: Any) -> Any:
    return manager.backend.allocate_token_bitmask(1).shape


def _compile_grammar(original: Any, manager: Any, request: Any) -> Any:
    try:
        return original(manager, request)
    except Exception as error:  # Each backend has errors of its own.
        if not is_switched_on(manager.vllm_config):
            raise
        logger.error("The grammar of request %s does not compile: %s", request.request_id, error)
        return _FailedGrammar()


class _FailedGrammar:
    """Rejects the first token, whereupon vLLM ends that one request with an error."""

    def is_terminated(self) -> bool:
        return True

    def accept_tokens(self, request_id: str, tokens: Iterable[int]) -> bool:
        return False

    def validate_tokens(self, tokens: Iterable[int]) -> list[int]:
        return []
