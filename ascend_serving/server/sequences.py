"""Follow each engine request through vLLM's output processor, from its start to its end.

Every route passes there, and there each token is seen even of an answer that does not stream.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger

from ascend_serving.engine.compat.recording import ABORT_REQUESTS, ADD_REQUEST, PROCESS_OUTPUTS
from ascend_serving.engine.scheduling.observer import waited_for
from ascend_serving.scheduler.admission.overload import Refusal

logger = init_logger("vllm.ascend_serving")
# By the stop reason that carries each from the scheduler.
_REFUSALS = {f"ascend_serving:{refusal.value}": refusal.value for refusal in Refusal}


@dataclass
class Sequence:
    """One choice of one prompt. Its times are on the monotonic clock."""

    on_end: Callable[[], None]
    first_token_at: float | None = None
    ended_at: float = 0
    waited_for: str | None = None
    finish_reason: str | None = None
    refusal: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


# Given each engine request of the call being handled, and its index among its prompt's choices.
on_start: ContextVar[Callable[[Any, int], Sequence] | None] = ContextVar("on_start", default=None)
# By the engine's request id, each with vLLM's own state of it.
_open: dict[str, tuple[Sequence, Any]] = {}


def install() -> None:
    ADD_REQUEST.wrap(_add_request)
    PROCESS_OUTPUTS.wrap(_process_outputs)
    ABORT_REQUESTS.wrap(_abort_requests)


def _add_request(original: Any, processor: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(processor, request, *args, **kwargs)
    state = processor.request_states.get(request.request_id)
    if state is None:  # this was the end of a streamed input
        _end(request.request_id, "stop")
    elif request.request_id not in _open and (start := on_start.get()):
        _open[request.request_id] = start(request, state.request_index), state
    return result


def _process_outputs(original: Any, processor: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(processor, outputs, *args, **kwargs)
    now = time.monotonic()
    for output in outputs:
        if output.request_id not in _open:
            continue
        sequence, _ = _open[output.request_id]
        if sequence.first_token_at is None:
            sequence.waited_for = waited_for(output)
            # A pooling result has no token.
            if output.new_token_ids or str(output.finish_reason) in ("stop", "length"):
                sequence.first_token_at = now
        if output.request_id not in processor.request_states:
            sequence.refusal = _REFUSALS.get(output.stop_reason)
            # The engine does not know of a stop string.
            _end(output.request_id, str(output.finish_reason) if output.finished else "stop")
    return result


def _abort_requests(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    aborted = original(processor, *args, **kwargs)
    for request_id in aborted:
        _end(request_id, "abort")
    return aborted


def fail_all() -> None:
    """vLLM ends nothing once its engine is dead."""
    for request_id in list(_open):
        _end(request_id, "error")


def _end(request_id: str, finish_reason: str) -> None:
    if request_id not in _open:
        return
    sequence, state = _open.pop(request_id)
    sequence.ended_at, sequence.finish_reason = time.monotonic(), finish_reason
    sequence.prompt_tokens = state.prompt_len
    sequence.cached_tokens = state.num_cached_tokens
    sequence.output_tokens = state.detokenizer.num_output_tokens() if state.detokenizer else 0
    try:
        sequence.on_end()
    except Exception:  # in vLLM's output loop, it would end every request
        logger.exception("A request could not be recorded.")
