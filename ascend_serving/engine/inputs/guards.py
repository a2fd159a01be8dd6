"""Requests that pass vLLM's own checks and would then kill its engine, or fail with no cause."""

from itertools import chain
from typing import Any

from ascend_serving.engine.compat import requests
from ascend_serving.engine.compat.symbol import Symbol
from ascend_serving.engine.inputs import grammars, terms
from ascend_serving.engine.inputs.numbers import check_numbers
from ascend_serving.engine.launch.resolved import is_switched_on


def install() -> None:
    requests.PROCESS_INPUTS.wrap(_process_inputs)
    requests.VALIDATE_PARAMS.wrap(_validate_params)
    grammars.install()


def _validate_params(original: Any, processor: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
    terms.validate_params(processor.vllm_config, params)
    return original(processor, params, *args, **kwargs)


def _process_inputs(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_switched_on(processor.vllm_config):
        return original(processor, *args, **kwargs)
    try:
        return _checked(original, processor, *args, **kwargs)
    except ValueError as error:
        raise requests.as_bad_request(error) from None


def _checked(
    original: Any,
    processor: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **more: Any,
) -> Any:
    config = processor.vllm_config
    _check_bad_words(getattr(params, "bad_words", None) or [], processor.tokenizer)
    request = original(processor, request_id, prompt, params, *args, **more)
    terms.warn_of_priority(config, request.priority)
    vocabulary = range(config.model_config.get_vocab_size())
    # The placeholders of images and embeddings need not be words of the vocabulary.
    if vocabulary and not request.mm_features and request.prompt_embeds is None:
        _require_known(request.prompt_token_ids, vocabulary, "The prompt")
    if request.sampling_params is not None:
        _check_token_ids(request.sampling_params, vocabulary)
        _check_for_runner(request.sampling_params, config)
        _check_min_tokens(request, config.model_config.max_model_len)
        _check_grammar(request.sampling_params, processor)
    check_numbers(request, signed_seeds=requests.uses_v2_runner(config))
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
    from vllm.utils import length_from_prompt_token_ids_or_embeds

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


def _check_token_ids(params: Any, vocabulary: range) -> None:
    _require_known(params.allowed_token_ids or [], vocabulary, "allowed_token_ids")
    _require_known(list(chain(*params.bad_words_token_ids or ())), vocabulary, "bad_words")
    # The model never emits an unknown stop token, but `min_tokens` would index its logits with it.
    params.stop_token_ids = [token for token in params.stop_token_ids if token in vocabulary]
    params.all_stop_token_ids.difference_update(
        [token for token in params.all_stop_token_ids if token not in vocabulary]
    )


def _check_for_runner(params: Any, config: Any) -> None:
    if requests.uses_v2_runner(config):
        stops = params.all_stop_token_ids if params.min_tokens else None
        _require_few(params.allowed_token_ids, requests.MAX_ALLOWED_TOKENS, "allowed_token_ids")
        _require_few(params.logit_bias, requests.MAX_BIASED_TOKENS, "logit_bias")
        _require_few(stops, requests.MAX_STOP_TOKENS, "With min_tokens, stop_token_ids")
    if params.logprob_token_ids is not None and config.speculative_config:
        raise ValueError("logprob_token_ids does not work with speculative decoding. Use logprobs.")


def _require_few(tokens: Any, limit: Symbol, where: str) -> None:
    if tokens and len(tokens) > limit.get():
        raise ValueError(
            f"{where} has {len(tokens)} tokens, and vLLM's model runner takes {limit.get()}. "
            "Give fewer."
        )


def _require_known(tokens: list[int], vocabulary: range, where: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if token not in vocabulary:
            raise ValueError(
                f"{where} has token id {token}, but this model's go from 0 to {vocabulary[-1]}."
            )
