"""Keep one request's grammar from killing the engine of a vLLM that has a single backend."""

import copy
from collections.abc import Iterable
from typing import Any

from ascend_serving.engine.compat import requests
from ascend_serving.engine.launch.resolved import is_switched_on
from ascend_serving.engine.log import logger


def install() -> None:
    if not requests.BACKEND_BY_NAME.exists:
        requests.START_GRAMMAR.wrap(_start_grammar)
        requests.COMPILE_GRAMMAR.wrap(_compile_grammar)


def _start_grammar(original: Any, manager: Any, request: Any) -> None:
    """Compile each grammar with the backend that validated it.

    vLLM picks a backend for each request, but compiles them all with the first request's.
    """
    if not (request.use_structured_output and is_switched_on(manager.vllm_config)):
        original(manager, request)
        return
    by_backend = vars(manager).setdefault("ascend_serving_by_backend", {})
    backend = requests.grammar_backend(request)
    if backend not in by_backend:
        by_backend[backend] = copy.copy(manager)
        by_backend[backend].backend = None
    original(by_backend[backend], request)
    manager.backend = manager.backend or by_backend[backend].backend  # It allocates the masks.
    if _mask_shape(by_backend[backend]) != _mask_shape(manager):
        logger.error("The %s backend's masks do not fit those already in use.", backend)
        request.structured_output_request.grammar = _failed_grammar()


def _mask_shape(manager: Any) -> Any:
    return manager.backend.allocate_token_bitmask(1).shape


def _compile_grammar(original: Any, manager: Any, request: Any) -> Any:
    try:
        return original(manager, request)
    except Exception as error:  # Each backend has errors of its own.
        if not is_switched_on(manager.vllm_config):
            raise
        logger.error("The grammar of request %s does not compile: %s", request.request_id, error)
        return _failed_grammar()


def _failed_grammar() -> Any:
    from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

    return StructuredOutputGrammar.register(_FailedGrammar)()


class _FailedGrammar:
    """Rejects the first token, whereupon vLLM ends that one request with an error."""

    def is_terminated(self) -> bool:
        return True

    def accept_tokens(self, request_id: str, tokens: Iterable[int]) -> bool:
        return False

    def validate_tokens(self, tokens: Iterable[int]) -> list[int]:
        return []
