"""Carry each rank's report to all, over the engine's own data-parallel group.

A collective call that one rank skips hangs the others. So the ranks settle once whether all take
part, and then each makes exactly one call in each turn, whatever its scheduler is doing. If a rank
dies the call raises, as vLLM's own does, and the engine ends.
"""

import functools
import time
from typing import Any

import msgspec
import torch
from vllm.logger import init_logger

from ascend_serving.engine.compat import ranks
from ascend_serving.scheduler.ranks.policy import RankPolicy
from ascend_serving.scheduler.ranks.report import Report

logger = init_logger("vllm.ascend_serving")
_REPORT_BYTES = 256
# Ranks whose reports have different fields sign different rolls.
_ROLL = f"ascend_serving/{Report()!r}"
_ALONE = (
    "Each rank keeps its own bank of slack, since %s. To have them prefill in the same steps, %s."
)


class Exchange:
    def __init__(self, core: Any) -> None:
        self._core = core
        self._policy = getattr(core.scheduler, "planner", None)
        self._shares: bool | None = None  # until the ranks have settled it
        self._decoder = msgspec.msgpack.Decoder(Report)
        if not isinstance(self._policy, RankPolicy):
            self._shares = False
        elif flag := ranks.regrouping_flag(core.vllm_config):
            logger.warning(_ALONE, f"ranks may come and go under {flag}", "take that flag out")
            self._shares = False
        else:
            core.dp_store.add(_ROLL, 1)

    def end_turn(self) -> None:
        if self._shares is None and ranks.has_just_synced(self._core):
            self._shares = self._all_signed()
        if self._shares and self._policy:
            self._policy.hear(self._gather(self._policy.report(time.monotonic())))

    def _all_signed(self) -> bool:
        """Ranks sign before vLLM's all-reduce and count after it, so all get the same count."""
        signed, size = self._core.dp_store.add(_ROLL, 0), self._core.dp_group.size()
        if signed == size:
            logger.info(
                "The %d ranks share one bank of slack, and prefill in the same steps.", size
            )
        else:
            why = f"only {signed} of the {size} run this version of our scheduler"
            logger.warning(_ALONE, why, "install and launch every node alike")
        return signed == size

    def _gather(self, report: Report) -> list[Report]:
        group, packed = self._core.dp_group, msgspec.msgpack.encode(report)
        # The first byte is the length.
        own = bytearray([len(packed)]) + packed.ljust(_REPORT_BYTES - 1)
        rows = torch.empty(group.size(), _REPORT_BYTES, dtype=torch.uint8, device="cpu")
        torch.distributed.all_gather(list(rows), torch.frombuffer(own, dtype=torch.uint8), group)
        return [self._decoder.decode(row[1 : 1 + int(row[0])].data) for row in rows.numpy()]


@functools.cache
def install() -> None:
    ranks.after_each_turn(lambda core: Exchange(core).end_turn)
