"""What each rank tells the others after a step, and the agreement that all derive from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..cost.model import Work
from ..step.budget import Need


class Timing(NamedTuple):
    """A rank's part in the last turn of the engine's loop."""

    launched: Work = Work()
    in_flight: float = 0.0  # the predicted time of its steps that have not ended
    seconds: float = math.inf  # of the step that ended, if that had any work
    age: int = 0  # the turns since that step was launched


class Prompts(NamedTuple):
    """The prefill that waits for nothing but time. Background work is not counted."""

    tokens: float = 0
    prefill_time: float = 0
    oldest_wait: float = 0


class Report(NamedTuple):
    timing: Timing = Timing()
    need: Need = Need()
    prompts: Prompts = Prompts()
    has_targets: bool = False
    needs_others: bool = False


class Agreement(NamedTuple):
    need: Need  # of all ranks, as if they were one engine
    prompts: Prompts  # the most that any rank has
    has_targets: bool
    ranks: int


def largest(works: Sequence[Work]) -> Work:
    return Work(*map(max, zip(*works, strict=True)))


def agree(reports: Sequence[Report]) -> Agreement:
    needs = [report.need for report in reports]
    asking = [report.need for report in reports if report.prompts.tokens]
    busy = sum(bool(report.prompts.tokens or report.need.decoding) for report in reports)
    # Each rank has allowed for its own steps in flight, but it will wait for the slowest.
    slack = min(report.need.bank + report.timing.in_flight for report in reports)
    cap = min(need.cap for need in needs)
    # A step opens for the rank that needs the longest, or short prompts would keep the bank low.
    ready = [need.least for need in asking if need.least < math.inf]
    need = Need(
        bank=slack - max(report.timing.in_flight for report in reports),
        cap=cap,
        longest=min(need.longest for need in needs),
        decoding=any(need.decoding for need in needs),
        least=max(ready, default=math.inf) if asking else cap,
        enough=max((need.enough for need in asking), default=math.inf),
        overdue=any(need.overdue for need in asking),
        # Paying costs the decodes of every rank their target, and gains only those with a backlog.
        paying=2 * sum(need.paying for need in asking) > busy,
        late=any(need.late for need in asking),
    )
    prompts = Prompts(*map(max, zip(*(report.prompts for report in reports), strict=True)))
    return Agreement(need, prompts, any(report.has_targets for report in reports), len(reports))
