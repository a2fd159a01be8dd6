"""What the running answers charge for a longer step: the rise in their chance to miss `tpot_ms`."""

import math
from collections.abc import Iterable, Sequence

from ..job import Job
from .bids import AIM

# Aim a little under the target: the client's clock also sees the server and the network.
_TPOT_AIM = 0.99
# An answer that is behind can count on this part of the time that plain steps leave it.
_CATCH_UP = 0.16
LESSER = 0.02  # what a less urgent class counts for
_PRICELESS = 1e12
_MOST_RISKS = 24  # it bounds the time to price a step, and the size of a rank's report
_LOST = 4.0  # this many times its reach behind, an answer has under a 2% chance


# One answer's chance to miss its target, or that of several which are alike: the longest step that
# leaves it on time, the seconds that it can expect to make up before it ends, and its weight.
Risk = tuple[float, float, float]


def risks_of(
    decoding: Iterable[Job],
    start: float,
    gap: float,
    answer: float,
    short: int,
    urgency: float | None,
) -> list[Risk]:
    """Token k is due k gaps after the first. Plain steps would give a token every `gap` seconds.

    `answer` is the mean length of an answer, and hardly any is under `short`. `urgency` is that of
    the prompts which bid, if any do.
    """
    risks, gains = [], dict[float, float]()
    for job in decoding:
        first = job.first_token_at or start  # one that is in flight comes with the next step
        if first > job.deadline:
            continue
        # A new answer will not end soon, so it has longer to catch up.
        left = _CATCH_UP * answer + (short - job.generated if short > job.generated else 0)
        if job.max_tokens:
            left = min(left, max(1, job.max_tokens - job.generated) / 2)
        weight, aim = 1.0, _TPOT_AIM
        if urgency is not None and job.urgency != urgency:
            # Less urgent prompts cannot outbid it, and leave some of its slack for those to come.
            weight, aim = (_PRICELESS, AIM) if job.urgency > urgency else (LESSER, aim)
        for tpot in job.tpots:
            if tpot < job.tpots[0]:  # a client's own counts as far as it leaves time for others
                weight *= max(0.0, 1 - gap / tpot)
            if tpot not in gains:
                gains[tpot] = max(tpot - gap, _CATCH_UP * tpot)
            slack, reach = first + job.generated * tpot * aim - start, left * gains[tpot]
            if slack > -_LOST * reach:
                risks.append((slack, reach, weight))
    return risks


def merged(risks: Iterable[Risk], longest: float) -> list[Risk]:
    """Those that a step could touch. Where they are many, the one least ahead stands for a few."""
    near = sorted([risk for risk in risks if risk[0] < longest])
    if len(near) <= _MOST_RISKS:
        return near
    size = math.ceil(len(near) / _MOST_RISKS)
    groups = [near[first : first + size] for first in range(0, len(near), size)]
    return [(*group[0][:2], sum([weight for _, _, weight in group])) for group in groups]


def expected_misses(risks: Sequence[Risk], seconds: float) -> float:
    """After a step this long. An answer's end is as likely at one token as at the next."""
    return -sum(
        [
            weight * math.expm1((slack - seconds) / reach)
            for slack, reach, weight in risks
            if slack < seconds
        ]
    )
