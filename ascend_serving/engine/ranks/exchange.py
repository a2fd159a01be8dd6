"""Carry each rank's report to all, over the engine's own data-parallel group.

A collective call that one rank skips hangs the others, so all start and stop in the same turn. A
rank that needs the others says so in the group's store, which all read when vLLM has just synced
them. From then on each makes exactly one call in each turn, whatever its scheduler is doing, until
the reports show that none needs it. If a rank dies the call raises, as vLLM's own does, and the
engine ends.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from ascend_serving.engine.compat import ranks
from ascend_serving.engine.log import logger
from ascend_serving.scheduler.ranks.policy import RankPolicy, Report

_REPORT_BYTES = 2048
# This key counts the ranks. It names the report's fields, so another version's rank is not counted.
_ROLL = f"ascend_serving/{Report()!r}"
_ALONE = "Each rank prices its steps alone, since %s. To have them prefill in the same steps, %s."


class Exchange:
    def __init__(self, core: Any, policy: RankPolicy) -> None:
        self._core, self._policy, self._store = core, policy, core.dp_store
        self._decoder = msgspec.msgpack.Decoder(Report)
        self._turn = self._spells = 0  # both are the same on every rank
        self._has_asked = self._shares = False
        self._store.add(_ROLL, 1)
        self._ask()

    def end_turn(self) -> None:
        self._turn += 1
        if not self._shares and ranks.has_just_synced(self._core):
            self._shares = self._was_asked() and self._all_signed
        if self._shares:
            reports = self._gather(self._policy.report(time.monotonic()))
            self._policy.hear(reports)
            if not any(report.needs_others for report in reports):
                self._store.delete_key(self._start_key)
                self._spells += 1
                self._has_asked = self._shares = False
        if not self._shares:
            self._ask()

    @property
    def _start_key(self) -> str:
        """A new key each time that sharing starts, since a slow rank may yet delete the old one."""
        return f"{_ROLL}/{self._spells}"

    def _ask(self) -> None:
        if not self._has_asked and self._policy.needs_others():
            self._has_asked = True
            self._store.compare_set(
                self._start_key, "", str(self._turn + 1)
            )  # the first write wins

    def _was_asked(self) -> bool:
        """Only what was written before vLLM's all-reduce counts: all ranks see that alike."""
        key = self._start_key
        return self._store.check([key]) and int(self._store.get(key)) <= self._turn

    @functools.cached_property
    def _all_signed(self) -> bool:
        """Ranks add themselves before vLLM's all-reduce and count after it, so all agree."""
        signed, size = self._store.add(_ROLL, 0), self._core.dp_group.size()
        if signed == size:
            logger.info(
                "The %d ranks price each step together, and prefill in the same steps.", size
            )
        else:
            why = f"only {signed} of the {size} run this version of our scheduler with chunking"
            logger.warning(_ALONE, why, "install and launch every node alike")
        return signed == size

    def _gather(self, report: Report) -> list[Report]:
        group, packed = self._core.dp_group, msgspec.msgpack.encode(report)
        own = bytearray(len(packed).to_bytes(2, "big") + packed.ljust(_REPORT_BYTES - 2))
        rows = torch.empty(group.size(), _REPORT_BYTES, dtype=torch.uint8, device="cpu")
        torch.distributed.all_gather(list(rows), torch.frombuffer(own, dtype=torch.uint8), group)
        return [
            self._decoder.decode(row[2 : 2 + int.from_bytes(row[:2], "big")].data)
            for row in rows.numpy()
        ]


def _start(core: Any) -> Callable[[], None]:
    policy = getattr(core.scheduler, "planner", None)
    if isinstance(policy, RankPolicy) and policy.can_hold:
        if (flag := ranks.regrouping_flag(core.vllm_config)) is None:
            return Exchange(core, policy).end_turn
        logger.warning(_ALONE, f"ranks may come and go under {flag}", "take that flag out")
    return lambda: None


@functools.cache
def install() -> None:
    ranks.after_each_turn(_start)
