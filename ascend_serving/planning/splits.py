"""The ways to lay a model out over a number of cards, each with an estimated profile."""

import argparse
import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path

from ascend_serving.errors import UserError
from ascend_serving.profiles.estimate.card import Card
from ascend_serving.profiles.estimate.costs import estimate
from ascend_serving.profiles.estimate.deployment import Deployment, Graphs
from ascend_serving.profiles.estimate.model_files import read_model
from ascend_serving.profiles.profile import Profile
from ascend_serving.traces.trace import Trace

MORE_CARDS = (2, 4, 8)  # times as many
_LEAST_KV_TOKENS = 1024
# Past this share, a trace's few longest requests do not decide whether a split fits.
_MUST_FIT = 0.99


def estimated_profiles(
    model: str,
    card: Card,
    cards: int | None,
    line: argparse.Namespace,
    trace: Trace,
    warn: Callable[[str], None],
) -> list[Profile]:
    """Every split of `cards` that fits and agrees with the line. With no number, the line's own."""
    one_byte = line.kv_cache_dtype.startswith(("fp8", "int8"))
    shape, precision = read_model(model, line.revision, line.quantization, 1 if one_byte else None)
    lengths = trace.prompts + trace.outputs
    given = Deployment(
        shape,
        card,
        precision,
        tensor_parallel=line.tensor_parallel_size or 1,
        data_parallel=line.data_parallel_size or 1,
        expert_parallel=line.enable_expert_parallel,
        memory_utilization=line.gpu_memory_utilization or Deployment.memory_utilization,
        mean_context=int((trace.prompts + trace.outputs / 2).mean()) + 1,
        graphs=_graphs(line),
    )
    longest = int(sorted(lengths)[int(len(lengths) * _MUST_FIT)])
    if (line.max_model_len or 0) > 0:  # `auto` is -1
        longest = line.max_model_len
    fitting = _fitting(
        _splits(given, cards, line) if cards else [given], max(longest, _LEAST_KV_TOKENS)
    )
    if not line.max_model_len and any(each.kv_tokens < shape.max_length for each in fitting):
        warn(
            f"the KV cache may not hold the model's context of {shape.max_length:,} tokens, and "
            "vLLM then refuses to start. Give --max-model-len."
        )
    name = Path(model).absolute().name
    return [estimate(each, f"{name} on {each.cards} x {card.name}") for each in fitting]


def wider_profiles(
    model: str, card: Card, profile: Profile, line: argparse.Namespace, trace: Trace
) -> list[Profile]:
    """With 2, 4 and 8 times the tensor parallelism, where the model can be split so."""
    wider, line = [], copy.copy(line)
    line.data_parallel_size = profile.data_parallel_size
    for times in MORE_CARDS:
        line.tensor_parallel_size = profile.tensor_parallel_size * times
        with contextlib.suppress(UserError):
            wider += estimated_profiles(model, card, None, line, trace, lambda _: None)
    return wider


def _graphs(line: argparse.Namespace) -> Graphs:
    mode = "NONE" if line.enforce_eager else str(line.compilation_config.cudagraph_mode)
    return {"NONE": Graphs.NONE, "PIECEWISE": Graphs.PIECEWISE}.get(mode, Graphs.FULL)


def _splits(given: Deployment, cards: int, line: argparse.Namespace) -> list[Deployment]:
    """Each is one replica. Ranks of a dense model are independent, and so count as replicas."""
    sizes = [size for size in range(1, cards + 1) if cards % size == 0]
    tensors = [line.tensor_parallel_size] if line.tensor_parallel_size else sizes
    ranks = sizes if given.model.experts else [1]
    splits = [
        replace(
            given,
            tensor_parallel=tensor,
            data_parallel=data,
            expert_parallel=given.expert_parallel or (bool(given.model.experts) and data > 1),
        )
        for tensor, data in product(
            tensors, [line.data_parallel_size] if line.data_parallel_size else ranks
        )
        if cards % (tensor * data) == 0
    ]
    if not splits:
        raise UserError(
            f"{cards} cards cannot be split into replicas of {given.flags}. Change --cards, or "
            "leave those flags out."
        )
    return splits


def _fitting(splits: list[Deployment], longest: int) -> list[Deployment]:
    fitting, faults = [], []
    for split in sorted(splits, key=lambda split: (split.cards, split.data_parallel)):
        try:
            split.check(longest)
            fitting.append(split)
        except UserError as fault:
            faults.append(fault)
    if not fitting:
        raise faults[-1]
    # Tensor parallelism between nodes is slow, and is kept only where nothing else fits.
    return [s for s in fitting if s.tensor_parallel <= s.card.cards_per_node] or fitting
