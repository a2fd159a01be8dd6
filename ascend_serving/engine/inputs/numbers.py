"""Refuse a number that the message to the engine, or the sampler's tensors, cannot hold."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import msgspec
import torch

_MSGPACK_INTEGERS = range(-(2**63), 2**64)
_INT64 = range(-(2**63), 2**63)
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def check_numbers(request: Any, signed_seeds: bool) -> None:
    """With `signed_seeds`, the model runner keeps the seeds in an int64 tensor."""
    fields = msgspec.structs.asdict(request.params)
    tokens = request.prompt_token_ids or [0]
    others = {"priority": request.priority, "A prompt's token id": [min(tokens), max(tokens)]}
    for name, number in _integers(fields | others):
        _require_within(name, number, _MSGPACK_INTEGERS)
    if (seed := fields.get("seed")) is not None:
        seeds = _INT64 if signed_seeds else _MSGPACK_INTEGERS
        # Each of the `n` samples takes the next seed.
        _require_within("seed", seed, range(seeds.start, seeds.stop - fields["n"] + 1))
    biases = [("logit_bias", bias) for bias in (fields.get("logit_bias") or {}).values()]
    for name, value in [*fields.items(), *biases]:
        if isinstance(value, float) and not abs(value) <= _LARGEST_FLOAT:
            raise ValueError(
                f"{name} is {value}. Give a finite number of size {_LARGEST_FLOAT:.2g} or less."
            )


def _require_within(name: str, number: int, allowed: range) -> None:
    if not allowed.start <= number < allowed.stop:
        raise ValueError(
            f"{name} does not fit in 64 bits. Give an integer from {allowed[0]} to {allowed[-1]}."
        )


def _integers(fields: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Every integer at any depth, with its dotted name."""
    pending = list(fields.items())
    while pending:
        name, value = pending.pop()
        if isinstance(value, int):
            yield name, value
        elif isinstance(value, list | tuple | set):
            pending += [(name, item) for item in value]
        elif isinstance(value, dict) or is_dataclass(value):
            members = value if isinstance(value, dict) else vars(value)
            pending += [(f"{name}.{key}", item) for key, item in members.items()]
