"""A device whose steps cost the sum of real kernels' timings, by LLMServingSim's tables."""

from pathlib import Path

import numpy as np
import pandas as pd

from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.cost.model import Work

LAYERS = 32  # Llama-3.1-8B
ONCE = ("embedding", "final_layernorm")


class Table:
    """Seconds by one size: linear between the rows, and in proportion beyond them."""

    def __init__(self, microseconds: "pd.Series[float]") -> None:
        self.sizes, self.seconds = microseconds.index.to_numpy(), microseconds.to_numpy() / 1e6

    def __call__(self, size: float) -> float:
        return np.interp(size, self.sizes, self.seconds) * max(1, size / self.sizes[-1])


def by_two_sizes(rows: pd.DataFrame, first: str, second: str):
    tables = {
        size: Table(part.groupby(second).time_us.mean()) for size, part in rows.groupby(first)
    }
    sizes = list(tables)

    def seconds(one: float, other: float) -> float:
        above = min(int(np.searchsorted(sizes, one)), len(sizes) - 1)
        near = sizes[max(0, above - 1) : above + 1]
        return np.interp(one, near, [tables[s](other) for s in near]) * max(1, one / sizes[-1])

    return seconds


def read_kernel_device(folder: Path) -> Profile:
    dense, head, attention = (
        pd.read_csv(folder / f"{name}.csv") for name in ("dense", "per_sequence", "attention")
    )
    dense["time_us"] *= [1 if k in ONCE else LAYERS * (1 + (k == "layernorm")) for k in dense.layer]
    by_tokens = Table(dense.groupby("tokens").time_us.sum())
    by_sequences = Table(head.groupby("sequences").time_us.sum())
    decode = by_two_sizes(attention[attention.prefill_chunk == 0], "n_decode", "kv_decode")
    prefill = by_two_sizes(attention[attention.n_decode == 0], "prefill_chunk", "kv_prefill")

    class KernelDevice(Profile):
        def seconds(self, work: Work, *_: object) -> float:
            total, before = by_tokens(work.tokens) + by_sequences(work.decodes + 1), 0.0
            if work.prefill:
                before = max(0.0, work.pairs / work.prefill - work.prefill / 2)
                total += LAYERS * prefill(work.prefill, before)
            if work.decodes:
                context = max(0.0, work.context - work.prefill - before)
                total += LAYERS * decode(work.decodes, context / work.decodes)
            return float(total)

    unused = dict.fromkeys(("floor_ms", "base_ms", "token_us", "context_ns", "pair_ns"), 1)
    return KernelDevice(
        name="8B on one RTX PRO 6000",
        source="the sum of measured kernels",
        kv_tokens=500_000,
        block_size=16,
        **unused,
    )
