"""Time one of our ops against a rival, on the device that they would run on."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .registry import Function

# A decode step and a prompt chunk. A card needs a long chunk too, to be bound by its memory.
_CPU_TOKENS = (8, 256)
_CARD_TOKENS = (8, 256, 2048)
_CALLS = 10
_ROUNDS = 7
# Two layers that call the same kernel differ by this much from one race to the next.
_NOISE = 0.05
_BALLAST_SIZE = 8192

# Gives the seconds that a call takes, by each clock that matters on the device.
Timer = Callable[[Callable[[], Any]], tuple[float, ...]]


@dataclass(frozen=True)
class Heat:
    """Each side's best seconds for a call of one size, by each of the timer's clocks."""

    tokens: int
    ours: tuple[float, ...]
    rival: tuple[float, ...]

    @property
    def ratio(self) -> float:
        """Our time over the rival's, by the clock on which we do worst."""
        return max(ours / rival for ours, rival in zip(self.ours, self.rival, strict=True))

    @property
    def lost(self) -> bool:
        return self.ratio > 1 + _NOISE


def race(
    ours: Function, rival: Function, inputs: Callable[[int], tuple[Any, ...]], on: str
) -> list[Heat]:
    """The two take turns, and each keeps its best round, so a stall does not decide the race."""
    timer, sizes = (_time_on_cpu, _CPU_TOKENS) if on == "cpu" else (_card_timer(on), _CARD_TOKENS)
    heats = []
    with torch.inference_mode():
        for tokens in sizes:
            # Each gets its own inputs, since the rival may work in place.
            calls = [partial(function, *inputs(tokens)) for function in (ours, rival)]
            for call in calls:
                call()  # The first call of a size may compile a kernel.
            rounds = [[timer(call) for call in calls] for _ in range(_ROUNDS)]
            best = [tuple(map(min, *side)) for side in zip(*rounds, strict=True)]
            heats.append(Heat(tokens, *best))
    return heats


def _time_on_cpu(call: Callable[[], Any]) -> tuple[float, ...]:
    """The quickest of several calls, since other processes interrupt most long stretches."""
    return (min(timeit.repeat(call, number=1, repeat=_CALLS)),)


def _card_timer(on: str) -> Timer:
    """Times the host's launch and the card's work apart.

    An eager step waits for the slower of the two. A replayed graph has no launches, so a quick
    launch must not hide a slow kernel.
    """
    card = torch.get_device_module(on)
    ballast = torch.zeros(_BALLAST_SIZE, _BALLAST_SIZE, dtype=torch.float16, device=on)

    def timer(call: Callable[[], Any]) -> tuple[float, ...]:
        start, end = card.Event(enable_timing=True), card.Event(enable_timing=True)
        # The calls queue up behind this product, and then run back to back.
        torch.mm(ballast, ballast)
        start.record()
        launch = timeit.timeit(call, number=_CALLS) / _CALLS
        end.record()
        end.synchronize()
        return launch, start.elapsed_time(end) / 1000 / _CALLS

    return timer
