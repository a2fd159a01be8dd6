"""Choose the step whose bids exceed its charges by most. Ranks in lock-step choose together."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from ..job import BACKGROUND
from .charges import Risk, expected_misses, merged

_LATENCY = 0.4  # the misses that it is worth to delay a request by all the time that it is allowed


class Offer(NamedTuple):
    """One size of step, filled with the first prompts in order."""

    seconds: float = 0.0
    bid: float = 0.0
    prefill: float = 0.0  # the part of its time that the prompts would take in any step
    waited: float = 0.0  # by its prompts, in all


class Quote(NamedTuple):
    """All that one engine has at stake in the next step."""

    offers: tuple[Offer, ...] = ()  # the shortest first
    risks: tuple[Risk, ...] = ()
    decodes: float = 0
    plain: float = 0.0  # the time of a step with no prefill
    longest: float = math.inf
    allowed: float = math.inf  # the time that a request's targets give it
    urgency: float = BACKGROUND  # of the first prompt in the offers


def best_length(quotes: Sequence[Quote], margin: float) -> float:
    """The best step's seconds, or 0 if it has no prefill. It may take `margin` times as long."""
    asking = [quote for quote in quotes if quote.urgency > BACKGROUND]
    asking = asking or [quote for quote in quotes if quote.offers]
    if not (lengths := _lengths(asking, min(quote.longest for quote in quotes))):
        return 0.0
    plain, decodes = max(q.plain for q in quotes), sum(q.decodes for q in quotes)
    price = _LATENCY / min(quote.allowed for quote in quotes)
    risks = merged([risk for quote in quotes for risk in quote.risks], margin * lengths[-1])
    at_risk_anyway = expected_misses(risks, margin * plain)

    def value(seconds: float) -> float:
        taken = [_longest_within(quote.offers, seconds) for quote in asking]
        bids = sum(offer.bid for offer in taken)
        charges = expected_misses(risks, margin * seconds) - at_risk_anyway
        # Every decode pays a step's fixed cost. Prompts wait as long in all, so as to share it.
        fixed_cost = seconds - plain - sum(offer.prefill for offer in taken) / len(quotes)
        latency = max(0.0, decodes * fixed_cost - sum(offer.waited for offer in taken))
        return bids - charges - price * latency

    best = max(lengths, key=value)
    return best if not decodes or value(best) > 0 else 0.0


def _lengths(quotes: Sequence[Quote], longest: float) -> list[float]:
    """Each that some engine offers. However long its least step is, an engine may ask for it."""
    lengths = {
        offer.seconds
        for quote in quotes
        for offer in quote.offers
        if offer.seconds <= max(longest, quote.offers[0].seconds)
    }
    # Many ranks offer many lengths, so keep one of those that are within a tenth of each other.
    return list({round(10 * math.log(seconds)): seconds for seconds in sorted(lengths)}.values())


def _longest_within(offers: Sequence[Offer], seconds: float) -> Offer:
    fit = bisect_right(offers, seconds, key=lambda offer: offer.seconds)
    return offers[fit - 1] if fit else Offer()
