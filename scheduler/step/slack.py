"""The time that decoding requests have in the bank, by the targets that they can still meet."""

import math
from collections.abc import Iterable

from ..job import Job

# Aim a little under the target: the client's clock also sees the server and the network.
TPOT_AIM = 0.99
# Nearly every answer has some least length, so a new one may borrow this part of what it would
# bank by then. The rest lets it pay back without stopping all prefill.
_BORROWED = 0.5


def next_token_due(
    decoding: Iterable[Job],
    start: float,
    step: float,
    catch_up_steps: float,
    least_output: int,
    own_targets: bool,
) -> float:
    """The earliest time at which a decode needs its next token. A plain step takes `step`.

    Token k is due k gaps after the first. A decode binds nobody if it missed its first token, or
    is further behind than `catch_up_steps` plain steps would make up. Its own gap, if tighter than
    its tenant's, counts only with `own_targets`, and falls back to the tenant's when it is lost.
    """
    due = math.inf
    for job in decoding:
        first = job.first_token_at or start  # one that is in flight comes with the next step
        missed = first > job.deadline and first > job.arrival + job.fallback.ttft
        if missed or job.generated == job.max_tokens:
            continue
        own, tenants = job.target.tpot, job.fallback.tpot
        for gap in (own, tenants) if own_targets and own < tenants else (max(own, tenants),):
            if step < gap < math.inf:
                token_due = first + job.generated * gap * TPOT_AIM
                if job.generated < least_output:
                    to_come = min(least_output, job.max_tokens or least_output) - job.generated - 1
                    token_due += max(0, to_come) * (gap - step) * _BORROWED
                if start + step - token_due <= (gap - step) * catch_up_steps:
                    if token_due < due:
                        due = token_due
                    break
    return due
