"""What the policy learns of sessions: their histories, endings, loads and ranks."""

import pytest

from ascend_serving.scheduler.cache.eviction import CacheSettings, FreeBlocks, Lane
from ascend_serving.scheduler.cache.reuse import SHARED, TURN, Endings, ReuseModel
from ascend_serving.scheduler.cost.loads import LoadCost
from ascend_serving.scheduler.ranks.affinity import Affinity

SYSTEM = ["s1", "s2"]


def test_sessions_need_no_names():
    model = ReuseModel()

    def turn(*own):
        lineage = model.arrived([*SYSTEM, *own], session=False, now=0)
        model.released(lineage, ending=(), now=0)
        return lineage.own.turn, lineage.shared_marks

    turn("other"), turn("another")  # now the system prompt is known to be shared
    assert [turn("a"), turn("a", "b"), turn("a", "b", "c")] == [(0, 2), (1, 2), (2, 2)]
    assert [turn("sub"), turn("sub", "agent")] == [(0, 2), (1, 2)]
    assert turn("a", "b", "c", "d") == (3, 2)
    assert [turn("summary"), turn("summary", "e")] == [(0, 2), (1, 2)]


def test_common_endings_keep_a_number_each_until_the_traffic_changes():
    endings = Endings()
    numbers = [endings.number(each) for n in range(200) for each in ("tool", "tool", "stop", n)]
    assert {tuple(numbers[n : n + 4]) for n in range(8, 800, 4)} == {(1, 1, 2, 0)}
    later = [endings.number(each) for _ in range(3000) for each in "xyz"]
    assert sorted(later[-3:]) == [1, 2, 3]


def test_one_prefix_is_evicted_whole_before_the_next_is_begun():
    model = ReuseModel()
    model.value = lambda kind, age: 1 / (1 + age) if kind == SHARED else 0.2
    blocks = FreeBlocks(CacheSettings(), range(8), model)
    for taken, kind in ((blocks.take(4, 0), SHARED), (blocks.take(4, 0), TURN)):
        blocks.add(taken, Lane("*", kind, False), now=0)
    assert blocks.value_of_next(2, 4, now=0) == pytest.approx((0.2 + 1) / 2)
    assert blocks.take(1, now=0) + blocks.take(3, now=100) == [4, 5, 6, 7]


def test_a_small_load_has_a_fixed_cost_and_one_slow_load_misleads_nobody():
    cost = LoadCost()
    for tokens, seconds in ((10_000, 9), (100, 0.1), (10_000, 0.3)):
        assert cost.predict(10_000, 10) == 0
        cost.landed(tokens, 0, seconds)
    assert [cost.predict(n, 10) for n in (10, 5000, 20_000)] == pytest.approx([0.1, 0.3, 0.6])
    assert cost.predict(1000, now=100) == 0


def test_a_turn_follows_its_history_until_the_backlog_there_costs_more_than_the_miss():
    affinity, history = Affinity(grain=100), list(range(1, 51))
    for n in range(20):  # each brings 500 new tokens
        assert affinity.choose(range(1000 * (n + 1), 1000 * (n + 1) + 5), 500, [0, 0, 0]) is None
    affinity.sent(history, 2)
    turn = [*history, *range(900, 905)]
    assert [affinity.choose(turn, 5500, [3, 0, load]) for load in (0, 9, 11)] == [2, 2, 1]
    assert affinity.choose([], 50, [3, 0, 0]) is None
