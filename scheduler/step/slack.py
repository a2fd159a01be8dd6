"""How long the next step may take, given the time that decoding requests have in the bank."""

import math
from collections.abc import Iterable

from ..job import Job

# Aim a little under the target: the client's clock also sees the server and the network.
TPOT_AIM = 0.99
# A request that missed its first token has missed the target. It still streams, but this many times
# slower at worst, so that a backlog drains in large, efficient steps.
_LATE_TPOT_FACTOR = 4
# A target this close to the device's fastest step would stop all prefill, so it is not pursued.
_HOPELESS_FACTOR = 1.15


def next_token_due(decoding: Iterable[Job], start: float, fastest_step: float) -> float:
    """The earliest time at which a decoding request needs its next token.

    Token k is due k gaps after the first. A first token that is still in flight comes at `start`.
    """
    hopeless = fastest_step * _HOPELESS_FACTOR
    due = math.inf
    for job in decoding:
        gap = job.target.tpot
        if gap > hopeless:
            first = job.first_token_at
            if first is None:
                first = start
            if first > job.arrival + job.target.ttft:
                gap *= _LATE_TPOT_FACTOR
            own = first + job.generated * gap * TPOT_AIM
            if own < due:
                due = own
    return due
