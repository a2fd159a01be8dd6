"""The time that decoding requests have in the bank, by the targets that they can still meet."""

import math
from collections.abc import Iterable

from ..job import Job

# Aim a little under the target: the client's clock also sees the server and the network.
TPOT_AIM = 0.99


def next_token_due(
    decoding: Iterable[Job],
    start: float,
    step: float,
    catch_up: float,
    own_targets: bool,
    aim: float,
    repaid_by: int,
) -> float:
    """The earliest time at which a decode needs its next token. Plain steps give one each `step`.

    Token k is due k gaps after the first, less what `aim` keeps in hand. A decode binds nobody if
    it missed its first token, or is further behind than `catch_up` seconds of plain steps would
    make up. Its own gap, if tighter than its tenant's, counts only with `own_targets`, and falls
    back to the tenant's when it is lost. A young decode has nothing in the bank yet, so it lends
    what plain steps would make up by its token `repaid_by`.
    """
    due = math.inf
    for job in decoding:
        first = job.first_token_at or start  # one that is in flight comes with the next step
        missed = first > job.deadline and first > job.arrival + job.fallback.ttft
        if missed or job.ending:
            continue
        own, tenants = job.target.tpot, job.fallback.tpot
        for gap in (own, tenants) if own_targets and own < tenants else (max(own, tenants),):
            if step < gap < math.inf:
                loan = 0.0
                if job.generated < repaid_by:
                    tokens = min(repaid_by, job.max_tokens or repaid_by) - job.generated - 1
                    loan = tokens * max(0.0, gap * aim - step)
                behind = start + step - first - job.generated * gap * TPOT_AIM - loan
                if behind * step <= (gap - step) * catch_up:
                    due = min(due, first + job.generated * gap * aim + loan)
                    break
    return due
