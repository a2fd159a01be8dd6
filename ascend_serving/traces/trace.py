"""A workload: when each request arrives, and how long its prompt and answer are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ascend_serving.errors import UserError

PREFIX_BLOCK = 512  # prompt tokens that one of Mooncake's hash ids stands for
# Ordinary tokens in any vocabulary.
_FIRST_TOKEN, _LAST_TOKEN = 32, 126


@dataclass(frozen=True)
class Trace:
    arrivals: NDArray[np.float64]  # seconds, sorted, from 0
    prompts: NDArray[np.int64]
    outputs: NDArray[np.int64]
    # Per request, ids of its leading blocks. Equal ids mean an equal prefix.
    prefixes: Sequence[list[int]] | None = None
    prefix_block: int = PREFIX_BLOCK
    # Per request, its `tenant`, `priority`, `session` and `background`, or None; the `seconds`
    # that it took; or the fields of an agent's `Turn`.
    labels: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.arrivals)

    @property
    def rate(self) -> float:
        """Requests a second; infinite if all come at once."""
        span = self.arrivals[-1]
        return float((len(self) - 1) / span) if span else np.inf

    def window(self, skip: int, count: int | None) -> "Trace":
        if skip >= len(self):
            raise UserError(f"The trace has {len(self)} requests. Give --skip less than that.")
        part = slice(skip, None if count is None else skip + count)
        return replace(
            self,
            arrivals=self.arrivals[part] - self.arrivals[skip],
            prompts=self.prompts[part],
            outputs=self.outputs[part],
            prefixes=self.prefixes and self.prefixes[part],
            labels={name: values[part] for name, values in self.labels.items()},
        )

    def picked(self, indices: Sequence[int]) -> "Trace":
        """These requests, each at its own time."""
        return replace(
            self,
            arrivals=self.arrivals[indices],
            prompts=self.prompts[indices],
            outputs=self.outputs[indices],
            prefixes=self.prefixes and [self.prefixes[index] for index in indices],
            labels={name: [values[i] for i in indices] for name, values in self.labels.items()},
        )

    def label(self, name: str, index: int) -> Any:
        return self.labels[name][index] if name in self.labels else None

    def mixed(self, name: str, weights: Mapping[Any, float], seed: int) -> "Trace":
        """Give each request one of these values of a label, drawn by weight."""
        generator = np.random.default_rng([seed, *name.encode()])
        values, shares = list(weights), np.array(list(weights.values()))
        drawn = generator.choice(len(values), len(self), p=shares / shares.sum())
        return replace(self, labels={**self.labels, name: [values[i] for i in drawn]})

    def at_rate(self, rate: float) -> "Trace":
        """The same bursts, stretched to this mean rate. Infinity queues everything at once."""
        if self.rate == np.inf:
            return replace(self, arrivals=np.arange(len(self)) / rate)
        return replace(self, arrivals=self.arrivals * (self.rate / rate))

    def spread(self) -> "Trace":
        """Undo a coarse clock: requests with one timestamp are spaced evenly up to the next."""
        times, firsts = np.unique(self.arrivals, return_index=True)
        end = times[-1] + (np.diff(times).mean() if len(times) > 1 else 0)
        arrivals = np.interp(np.arange(len(self)), [*firsts, len(self)], [*times, end])
        return replace(self, arrivals=arrivals)

    def scaled(self, prompt: float, output: float) -> "Trace":
        return replace(
            self,
            prompts=np.maximum(1, np.rint(self.prompts * prompt)).astype(np.int64),
            outputs=np.maximum(1, np.rint(self.outputs * output)).astype(np.int64),
            prefix_block=max(1, round(self.prefix_block * prompt)),
        )

    def repeated(self, laps: int) -> "Trace":
        """The trace run back to back. No lap shares a prefix with another."""
        lap = len(self) / self.rate
        prefixes = self.prefixes and [
            [block * laps + i for block in blocks] for i in range(laps) for blocks in self.prefixes
        ]
        return replace(
            self,
            arrivals=np.concatenate([self.arrivals + i * lap for i in range(laps)]),
            prompts=np.tile(self.prompts, laps),
            outputs=np.tile(self.outputs, laps),
            prefixes=prefixes,
            labels={name: list(values) * laps for name, values in self.labels.items()},
        )

    def prompt_tokens(self, index: int, seed: int) -> list[int]:
        """Random tokens that share exactly the prefixes that the trace says are shared."""
        length = int(self.prompts[index])
        blocks = self.prefixes[index][: -(-length // self.prefix_block)] if self.prefixes else []
        ids = np.array([block % (1 << 64) for block in blocks], np.uint64)
        places = np.arange(self.prefix_block, dtype=np.uint64)
        shared = _scramble(_scramble(_scramble(ids) + np.uint64(seed))[:, None] + places).ravel()
        tokens = (shared[:length] % np.uint64(_LAST_TOKEN - _FIRST_TOKEN)).astype(np.int64)
        generator = np.random.default_rng([seed, 1, index])
        own = generator.integers(_FIRST_TOKEN, _LAST_TOKEN, length - len(tokens))
        return np.concatenate([tokens + _FIRST_TOKEN, own]).tolist()


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's mixing step. A seeded generator for each block is far slower."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
