"""The benchmarks' devices. They stay as they are when a shipped profile or a test's one changes."""

from pathlib import Path
from typing import Any

from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.cost.model import Work
from benchmarks.kernel_device import read_kernel_device


class RoundedKnee(Profile):
    """Reading the weights, `floor_ms`, gives way to arithmetic gradually. No profile can say so."""

    def _own_ms(self, work: Work) -> float:
        weights_and_tokens = (self.floor_ms**4 + (self.token_us * work.tokens / 1e3) ** 4) ** 0.25
        attention = (self.context_ns * work.context + self.pair_ns * work.pairs) / 1e6
        return self.base_ms + weights_and_tokens + attention


def _with_fixed_cost(name: str, *costs: float) -> Profile:
    keys = ("base_ms", "floor_ms", "token_us", "context_ns", "pair_ns", "experts_ms")
    fields: dict[str, Any] = dict(zip((*keys, "prefill_floor_ms", "kv_tokens"), costs, strict=True))
    return RoundedKnee(name=name, source="a rough fit to published runs", block_size=128, **fields)


def _with_no_fixed_cost(name: str, *costs: float) -> Profile:
    keys = ("floor_ms", "base_ms", "token_us", "context_ns", "pair_ns", "draft_ms", "transfer_us")
    sizes = ("tile", "kv_tokens", "block_size")
    return Profile(name=name, source="made up", **dict(zip((*keys, *sizes), costs, strict=True)))


def changed(profile: Profile, **changes: Any) -> Profile:
    return profile.model_copy(update=changes)


DENSE_32B = _with_fixed_cost("32B on eight cards", 6, 10.5, 65, 34, 2.0, 0, 160, 1_400_000)
EXPERTS_30B = _with_fixed_cost("30B with experts", 9, 2, 42, 25, 1.5, 14, 185, 1_600_000)
EXPERTS_ON_TWO = changed(
    _with_fixed_cost("experts on two cards", 8, 2, 22, 48, 2.7, 14, 150, 800_000),
    kv_kib=48,  # as Qwen3-30B-A3B, over half of PCIe 4.0 x16
    host_us=3.072,
)
FOUR_RANKS = changed(EXPERTS_30B, data_parallel_size=4, enable_expert_parallel=True)

PLAIN_8B = _with_no_fixed_cost("plain 8B", 15, 5, 70, 100, 4.0, 1.8, 8.7, 128, 310_000, 128)
PLAIN_32B = _with_no_fixed_cost("plain 32B", 35, 30, 110, 53, 8.0, 1.2, 4.4, 128, 600_000, 128)
FAST_8B = _with_no_fixed_cost("fast 8B", 6.5, 0.5, 21, 44, 0.82, 1.1, 4.4, 1, 467_000, 16)


def hard_devices(kernels: Path | None) -> dict[str, Profile]:
    return {
        "8B": PLAIN_8B,
        "32B": PLAIN_32B,
        "fast 8B": FAST_8B,
        "eager": DENSE_32B,
        "experts": EXPERTS_30B,
        "noisy": changed(PLAIN_8B, noise=0.2, stall_share=0.005, stall_ms=500),
        "stepped": changed(PLAIN_8B, token_us=0, token_steps_ms={128: 12, 448: 33, 1280: 88}),
        "small": changed(PLAIN_8B, kv_tokens=50_000),
    } | ({"kernels": read_kernel_device(kernels)} if kernels else {})
