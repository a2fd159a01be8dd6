"""Put the order together: the policy picks the class, and `order` works within it."""

from ..settings import OrderName, PolicyName, Settings
from .base import ByArrival, LongestCachedFirst, Order, ShortestFirst
from .deadline import MostDeadlines
from .priority import ByPriority
from .shares import FairShares


def make_order(settings: Settings) -> Order:
    def within_class() -> Order:
        match settings.order:
            case OrderName.ARRIVAL:
                return ByArrival()
            case OrderName.DEADLINE:
                return MostDeadlines(settings.late_share)
            case OrderName.SHORTEST:
                return ShortestFirst()
            case OrderName.PREFIX:
                return LongestCachedFirst()

    match settings.policy:
        case PolicyName.FCFS:
            return within_class()
        case PolicyName.PRIORITY:
            return ByPriority(within_class)
        case PolicyName.WFQ:
            return FairShares(within_class, lambda name: settings.tenant(name).weight)
