"""What we touch in vLLM's HTTP server."""

import contextlib
import os
import re
import signal
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ascend_serving.engine.compat.symbol import Symbol
from ascend_serving.engine.compat.versions import is_before

_CLIENT = "vllm.v1.engine.async_llm:AsyncLLM"
_RESPONSES = "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"
_MESSAGES = "vllm.entrypoints.anthropic.serving:AnthropicServingMessages"
_COHERE = "vllm.entrypoints.cohere.serving:CohereServingChatV2"
_TOKENS = (
    "vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens",
    "vllm.entrypoints.serve.disagg.serving:ServingTokens",
)
_CLI_ARGS = ("common", "launchers", "openai")
_MEDIA = (
    "vllm.renderers.chat_utils.item_tracker",
    "vllm.renderers.chat_utils",
    "vllm.entrypoints.chat_utils",
)

# Starting and stopping. We read these settings with getattr, so only the check would see a rename.
FRONTEND_SETTINGS = tuple(
    Symbol(*(f"vllm.entrypoints.{at}.cli_args:FrontendArgs.{name}" for at in _CLI_ARGS))
    for name in ("middleware", "chat_template", "default_chat_template_kwargs")
)
SET_UP_ENVIRONMENT = Symbol(
    "vllm.entrypoints.common.startup:cli_env_setup()",
    "vllm.entrypoints.serve.utils.api_utils:cli_env_setup()",
)
CONFIGURE_LOGGING = Symbol("vllm.logger:configure_logging_from_args(args)", since="0.35")
LOAD_PLUGINS = Symbol("vllm.plugins:load_general_plugins()")
HTTP_STARTUP = Symbol("uvicorn:Server.startup(self, ...)")
HTTP_SIGNAL = Symbol("uvicorn:Server.handle_exit(self, ...)")
HTTP_SHUTDOWN = Symbol("uvicorn:Server.shutdown(self, ...)")
ENGINE_SHUTDOWN = Symbol(f"{_CLIENT}.shutdown(self, timeout=)")
FAIL_ALL_REQUESTS = Symbol(
    "vllm.v1.engine.output_processor:OutputProcessor.propagate_error(self, e)"
)
WAIT_FOR_API_PROCESSES = Symbol(
    "vllm.entrypoints.cli.serve:wait_for_completion_or_failure(api_server_manager=, ...)"
)
CHEAPEST_ENGINE_CALL = Symbol("vllm.v1.engine.core:EngineCore.is_scheduler_paused(self)")

# A request's way to the engine and back.
_BALANCER = "vllm.v1.engine.core_client:DPLBAsyncMPClient"
CHOOSE_ENGINE = Symbol(f"{_BALANCER}.get_core_engine_for_request(self, request)")
ENGINE_LOADS = Symbol(f"{_BALANCER}.lb_engines")
GENERATE = Symbol(f"{_CLIENT}.generate(self, prompt, sampling_params, request_id, ...)")
ENCODE = Symbol(f"{_CLIENT}.encode(self, prompt, pooling_params, request_id, ...)")
CHECK_QUEUE_LIMITS = Symbol(f"{_CLIENT}.check_admission(self, ...)", since="0.30")
SESSION_ID = Symbol(f"{_CLIENT}.generate(self, session_id=, ...)", since="0.30")
BEAM_SEARCH = Symbol(
    "vllm.entrypoints.generate.beam_search.online:BeamSearchOnlineMixin.beam_search"
    "(self, prompt, request_id, params, ...)"
)
GATHER_SAMPLES = Symbol(
    "vllm.v1.engine.parallel_sampling:ParentRequest.get_outputs"
    "(self, child_request_id, completion_output, ...)"
)
GENERATION_ERROR = Symbol(
    "vllm.exceptions:GenerationError", "vllm.entrypoints.openai.engine.protocol:GenerationError"
)
ERROR_RESPONSE = Symbol(
    *(
        f"vllm.entrypoints.serve.{folder}.error_response:create_error_response"
        "(message, err_type, status_code)"
        for folder in ("exception_handling", "utils")
    )
)

# Work that vLLM hands to a thread.
MEDIA_HASHES = Symbol("vllm.multimodal.processing.inputs:ProcessorInputs.get_mm_hashes(self, ...)")

# The routes.
RESOLVE_MEDIA = Symbol(*(f"{at}:MultiModalItemTracker.resolve_items(self, ...)" for at in _MEDIA))
RESOLVE_MEDIA_ASYNC = Symbol(
    *(f"{at}:AsyncMultiModalItemTracker.resolve_items(self, ...)" for at in _MEDIA)
)
CREATE_COMPLETION = Symbol(
    "vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion.create_completion"
    "(self, request, ...)"
)
PROMPT_DETAILS = Symbol(
    *(f"vllm.entrypoints.{at}.engine.protocol:PromptTokenUsageInfo" for at in ("serve", "openai"))
)
SERVE_TOKENS = Symbol(*(f"{at}.serve_tokens(self, request, ...)" for at in _TOKENS))
STREAM_TOKENS = Symbol(
    *(f"{at}.serve_tokens_stream_generator(self, request, result_generator, ...)" for at in _TOKENS)
)
CREATE_MESSAGES = Symbol(f"{_MESSAGES}.create_messages(self, ...)")
COUNT_TOKENS = Symbol(f"{_MESSAGES}.count_tokens(self, ...)")
STREAM_MESSAGES = Symbol(f"{_MESSAGES}.message_stream_converter(self, generator, ...)")
CREATE_COHERE_CHAT = Symbol(
    f"{_COHERE}.create_chat_v2(self, ...)", since="0.30", with_package="cohere"
)
STREAM_COHERE_CHAT = Symbol(
    f"{_COHERE}._chat_completion_stream_to_v2(self, generator, ...)",
    since="0.30",
    with_package="cohere",
)
CREATE_RESPONSE = Symbol(f"{_RESPONSES}.create_responses(self, request, ...)")
RETRIEVE_RESPONSE = Symbol(f"{_RESPONSES}.retrieve_responses(self, response_id, ...)")
CANCEL_RESPONSE = Symbol(f"{_RESPONSES}.cancel_responses(self, response_id, ...)")
WHOLE_RESPONSE = Symbol(f"{_RESPONSES}.responses_full_generator(self, request, ...)")
STREAM_RESPONSE = Symbol(
    f"{_RESPONSES}.responses_stream_generator"
    "(self, request, sampling_params, result_generator, ...)"
)
FOLLOW_RESPONSE = Symbol(
    f"{_RESPONSES}.responses_background_stream_generator(self, response_id, starting_after)"
)
RESPONSE_NOT_FOUND = Symbol(f"{_RESPONSES}._make_not_found_error(self, response_id)")
STORES_RESPONSES = Symbol(f"{_RESPONSES}.enable_store")
STORED_RESPONSES = Symbol(f"{_RESPONSES}.response_store")
STORED_EVENTS = Symbol(f"{_RESPONSES}.event_store")
RESPONSE_TASKS = Symbol(f"{_RESPONSES}.background_tasks")

# Faults that vLLM has since mended, which no name or signature shows.
FAILS_ON_NULL_MAX_TOKENS = is_before("0.30")
TOKEN_ROUTE_LOSES_CHOICES = is_before("0.30")
TOKEN_STREAM_LOSES_CHOICES = is_before("0.35")


def configure_logging(args: Any) -> None:
    """Apply the flags for logging, as `vllm serve` does where it has them."""
    if CONFIGURE_LOGGING.exists:
        CONFIGURE_LOGGING.get()(args)


class LoadsPlugins(str):
    """A string that loads the plugins in each process that unpickles it.

    A spawned API process would read its arguments before it loads them, and so without our hooks.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _after_loading_plugins, (str(self),)


def _after_loading_plugins(text: str) -> LoadsPlugins:
    LOAD_PLUGINS.get()()
    return LoadsPlugins(text)


@cache
def route_signals() -> None:
    """Have each signal reach the process that it is meant for."""
    # A forked engine shares the event loop's wake-up pipe, so the API process would take the
    # engine's SIGTERM for its own, and exit as if it had been asked to.
    os.register_at_fork(after_in_child=partial(signal.set_wakeup_fd, -1))

    # The parent of several API processes passes SIGHUP on, but only once they have all started:
    # they inherit an ignored signal, and not a handler.
    def wait(original: Any, *args: Any, api_server_manager: Any, **kwargs: Any) -> Any:
        def forward(number: int, frame: object) -> None:
            for process in api_server_manager.processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, number)

        signal.signal(signal.SIGHUP, forward)
        return original(*args, api_server_manager=api_server_manager, **kwargs)

    WAIT_FOR_API_PROCESSES.wrap(wait)


def wrap_shutdown(owner: Any, wrapper: Callable[..., Any]) -> None:
    """On the object, since vLLM's subclass of uvicorn's server has a `shutdown` of its own."""
    owner.shutdown = partial(wrapper, owner.shutdown)


def beam_step(request_id: str) -> tuple[str, int | None]:
    """The id of the beam search that a request is a step of, and its beam."""
    step = re.fullmatch(r"(.*)-\w+-beam-(\d{1,9})", request_id, re.DOTALL)
    return (step[1], int(step[2])) if step else ("", None)
