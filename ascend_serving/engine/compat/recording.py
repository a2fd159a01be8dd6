"""What the status, the metrics and the request log need of vLLM."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from ascend_serving.engine.compat.symbol import Symbol

T = TypeVar("T")
ENGINE_CORE = Symbol("vllm.v1.engine.core:EngineCore")
CALL_ONE_ENGINE = Symbol(
    "vllm.v1.engine.core_client:AsyncMPClient._call_utility_async(self, method, engine=)"
)
ENGINES = Symbol("vllm.v1.engine.core_client:MPClient.core_engines")
API_PROCESS_INDEX = Symbol("vllm.v1.engine.core_client:AsyncMPClient.client_index")
COLLECT_FROM_PROCESSES = Symbol(
    "prometheus_client.multiprocess:MultiProcessCollector.collect(self)"
)
SCHEDULER_CLASS = Symbol("vllm.config.scheduler:SchedulerConfig.get_scheduler_cls(self)")
_OUTPUT_PROCESSOR = "vllm.v1.engine.output_processor:OutputProcessor"
ADD_REQUEST = Symbol(f"{_OUTPUT_PROCESSOR}.add_request(self, request, ...)")
PROCESS_OUTPUTS = Symbol(f"{_OUTPUT_PROCESSOR}.process_outputs(self, engine_core_outputs, ...)")
ABORT_REQUESTS = Symbol(f"{_OUTPUT_PROCESSOR}.abort_requests(self, ...)")


def add_engine_method(name: str, method: Callable[..., Any]) -> None:
    """The API process can call it by name. vLLM matches the arguments to named parameters."""
    setattr(ENGINE_CORE.get(), name, method)


async def call_every_engine(engine_client: Any, method: str, *args: Any) -> list[Any]:
    """vLLM's own call returns only the first data-parallel engine's answer."""
    return await asyncio.gather(*(call(method, *args) for call in engine_callers(engine_client)))


async def within(seconds: float, call: Awaitable[T]) -> T:
    # Shielded: vLLM's client fails if it gets the answer to a cancelled call.
    return await asyncio.wait_for(asyncio.shield(call), seconds)


def engine_callers(engine_client: Any) -> list[Callable[..., Awaitable[Any]]]:
    """For each engine that this API process sends to, a function that calls its methods by name."""
    client, call = engine_client.engine_core, CALL_ONE_ENGINE.get()
    return [partial(call, client, engine=engine) for engine in client.core_engines]


def is_first_api_process(engine_client: Any) -> bool:
    return not engine_client.engine_core.client_index
