"""Put the order together: classes by urgency, then fair shares if asked for, then `order`."""

from functools import partial

from ..settings import OrderName, PolicyName, Settings
from .arrival import ByArrival, LongestCachedFirst, ShortestFirst
from .deadline import ByBid
from .priority import ByPriority
from .shares import FairShares


def make_order(settings: Settings) -> ByPriority:
    """Under every policy but `priority`, background work is the only other class."""
    within = {
        OrderName.ARRIVAL: ByArrival,
        OrderName.DEADLINE: ByBid,
        OrderName.SHORTEST: ShortestFirst,
        OrderName.PREFIX: LongestCachedFirst,
    }[settings.order]
    shares = partial(FairShares, within, lambda name: settings.tenant(name).weight)
    fair = settings.policy is PolicyName.WFQ
    return ByPriority(shares if fair else within, settings.preemption_threshold)
