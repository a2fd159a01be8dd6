"""What the request guards patch in vLLM, and the limits that they hold requests to."""

import functools
from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

_INPUTS = "vllm.v1.engine.input_processor:InputProcessor"
PROCESS_INPUTS = Symbol(f"{_INPUTS}.process_inputs(self, request_id, prompt, params, ...)")
VALIDATE_PARAMS = Symbol(f"{_INPUTS}._validate_params(self, params, ...)")
VALIDATION_ERROR = Symbol("vllm.exceptions:VLLMValidationError")
# vLLM removed this switch together with the V1 model runner.
RUNNER_CHOICE = Symbol("vllm.config:VllmConfig.use_v2_model_runner", before="0.35")

# The V2 model runners keep these lists in tables of a fixed width, and die of a longer one.
_BIAS = "vllm.v1.worker.gpu.sample.logit_bias"
MAX_ALLOWED_TOKENS = Symbol(f"{_BIAS}:MAX_NUM_ALLOWED_TOKEN_IDS")
MAX_BIASED_TOKENS = Symbol(f"{_BIAS}:MAX_NUM_LOGIT_BIAS_TOKENS")
MAX_STOP_TOKENS = Symbol(f"{_BIAS}:MAX_NUM_STOP_TOKEN_IDS")

_GRAMMARS = "vllm.v1.structured_output:StructuredOutputManager"
# A vLLM with this has a backend for each request, and itself refuses what does not compile.
BACKEND_BY_NAME = Symbol(f"{_GRAMMARS}._get_backend", since="0.35")
START_GRAMMAR = Symbol(f"{_GRAMMARS}.grammar_init(self, request)")
COMPILE_GRAMMAR = Symbol(
    f"{_GRAMMARS}._create_grammar(request, backend)", f"{_GRAMMARS}._create_grammar(self, request)"
)
GRAMMAR_BACKEND = Symbol("vllm.sampling_params:StructuredOutputsParams._backend")


def uses_v2_runner(config: Any) -> bool:
    return bool(config.use_v2_model_runner) if RUNNER_CHOICE.exists else True


def grammar_backend(request: Any) -> str:
    """The name of the backend that accepted this request's grammar."""
    return request.sampling_params.structured_outputs._backend


def as_bad_request(error: ValueError) -> Exception:
    """From 0.30, vLLM answers a plain `ValueError` with a 500 that hides its message."""
    return error if isinstance(error, VALIDATION_ERROR.get()) else _bad_request()(str(error))


@functools.cache
def _bad_request() -> type[Exception]:
    return type("BadRequest", (VALIDATION_ERROR.get(), ValueError), {})
