"""Put the order together: the policy picks the class, and `order` works within it."""

from ..settings import OrderName, PolicyName, Settings
from .arrival import ByArrival, LongestCachedFirst, ShortestFirst
from .base import Order
from .deadline import MostDeadlines
from .priority import ByPriority
from .shares import FairShares


def make_order(settings: Settings) -> Order:
    within_class = {
        OrderName.ARRIVAL: ByArrival,
        OrderName.DEADLINE: MostDeadlines,
        OrderName.SHORTEST: ShortestFirst,
        OrderName.PREFIX: LongestCachedFirst,
    }[settings.order]
    if settings.policy is PolicyName.PRIORITY:
        return ByPriority(within_class, settings.preemption_threshold)
    if settings.policy is PolicyName.WFQ:
        return FairShares(within_class, lambda name: settings.tenant(name).weight)
    return within_class()
