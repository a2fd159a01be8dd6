"""Quotas and queue limits over several ranks, each a real scheduler on a simulated clock."""

import asyncio
import math
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_serving.engine.compat.recording import ENGINE_CORE
from ascend_serving.engine.protocol import Terms, terms_header
from ascend_serving.scheduler.settings import QueueLimits
from ascend_serving.server.limits.ranks import RankLimits
from ascend_serving.traces.run import Outcome
from tests.support.harness import Watched, ours, trace

ROUND = 0.1


class Rank(Watched):
    def _give_up(self, scheduler):
        """A rank may rightly idle for long, while others hold its tenant's places."""

    async def call(self, method, *args):
        def sent(value):
            return msgspec.msgpack.decode(msgspec.msgpack.encode(value))

        core = SimpleNamespace(scheduler=self.scheduler)
        with self.clock():
            return sent(getattr(ENGINE_CORE.get(), method)(core, *sent(args)))


class Server:
    """Each rank gets its rows: an arrival time, a prompt length, an output length and a tenant."""

    def __init__(self, *rows_by_rank, flags="", **keys):
        self.ranks = [
            Rank(
                trace(*(row[:3] for row in rows), tenant=[r[3] for r in rows]), ours(flags, **keys)
            )
            for rows in rows_by_rank
        ]
        self.settings = self.ranks[0].scheduler.planner.settings
        self.most_running = Counter()
        self._limits, self._now = RankLimits(), 0.0

    def run(self, until=600):
        busy = dict.fromkeys(self.ranks)
        while busy and self._now < until:
            exchange = partial(self._limits.exchange, [r.call for r in self.ranks], self.settings)
            has_news = asyncio.run(exchange())
            self._now += ROUND / 5 if has_news else ROUND
            while busy and (rank := min(busy, key=lambda rank: rank.now)).now < self._now:
                if not rank.group.has_work and self._now < rank.clients.due < math.inf:
                    rank.now = self._now  # or it would skip ahead to its next arrival
                    continue
                with rank.clock():
                    if not rank.advance():
                        del busy[rank]
                self.most_running |= self._running()
        return [[record.outcome for record in rank.records] for rank in self.ranks]

    def _running(self):
        policies = [rank.scheduler.planner for rank in self.ranks]
        return Counter(job.tenant for p in policies for job in (*p.prefilling, *p.decoding))


_ROWS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(1, 600), st.integers(1, 25), st.sampled_from("ab")),
    min_size=1,
    max_size=6,
).map(sorted)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(_ROWS, min_size=2, max_size=3), st.integers(1, 4))
def test_a_quota_is_never_passed_and_every_request_ends(rows_by_rank, limit):
    server = Server(*rows_by_rank, tenants={"*": {"max_running": limit}})
    outcomes = server.run()
    assert {outcome for rank in outcomes for outcome in rank} == {Outcome.COMPLETED}
    assert max(server.most_running.values(), default=0) <= limit
    for rank in server.ranks:
        rank.assert_nothing_held()


def test_one_rank_may_use_the_whole_quota_and_an_even_share_waits_for_nothing():
    rows = [(0.01, 10, 50, "a")] * 6
    server = Server(rows, [(9, 10, 1, "b")], tenants={"a": {"max_running": 4}})
    server.run()
    first_tokens = [record.token_times[0] for record in server.ranks[0].records]
    assert server.most_running["a"] == 4 and first_tokens[1] < ROUND < first_tokens[2] < 3 * ROUND


def test_the_ranks_take_turns_at_a_single_place():
    server = Server(*[[(0.01, 10, 5, "a")] * 3] * 2, tenants={"a": {"max_running": 1}})
    server.run()
    starts = [(r.token_times[0], i) for i, rank in enumerate(server.ranks) for r in rank.records]
    assert [index for _, index in sorted(starts)] == [0, 1] * 3


@pytest.mark.parametrize("flex_rank", [0, 1], ids=["same rank", "other rank"])
def test_a_request_takes_the_place_of_its_tenants_background_work_on_any_rank(flex_rank):
    rows = [[(1, 10, 5, "a")], [(9, 10, 1, "b")]]
    rows[flex_rank][:0] = [(0.01, 10, 200, "a")] * 3
    server = Server(*rows, tenants={"a": {"max_running": 2}})
    server.ranks[flex_rank]._on_request = lambda request: as_flex(request, "a", first=3)
    outcomes = server.run()
    assert {outcome for rank in outcomes for outcome in rank} == {Outcome.COMPLETED}
    assert server.ranks[0].records[-1].ttft < 3 * ROUND and server.most_running["a"] == 2
    assert sum(len(step.preempted) for rank in server.ranks for step in rank.steps) == 1


def test_a_tenants_full_queue_sheds_its_background_work_on_another_rank():
    keys = {"tenants": {"a": {"max_queued": 3}}}
    server = Server(queueing(0.1, 0.2, 0.3), queueing(0.4), flags="--max-num-seqs 1", **keys)
    server.ranks[0]._on_request = lambda request: as_flex(request, "a", first=4)
    assert refused(server.run()) == [[3], []]


def as_flex(request, tenant, first):
    if int(request.request_id) < first:
        request.trace_headers = terms_header(Terms(tenant, background=True))


def queueing(*arrivals, tenant="a"):
    """The rank's one seat is taken, and then these arrive."""
    return [(0, 10, 150, "seated"), *((arrival, 100, 1, tenant) for arrival in arrivals)]


def refused(outcomes):
    return [[i for i, each in enumerate(rank) if each is Outcome.REJECTED] for rank in outcomes]


@pytest.mark.parametrize(
    "keys",
    [
        {"overload": {"max_queued_requests": 3}},
        {"overload": {"max_queued_tokens": 300}},
        {"tenants": {"a": {"max_queued": 3}}},
    ],
)
def test_the_latest_to_arrive_at_any_rank_are_refused(keys):
    server = Server(queueing(0.1, 0.3, 0.5), queueing(0.2, 0.4), flags="--max-num-seqs 1", **keys)
    assert refused(server.run()) == [[3], [2]]


@pytest.mark.parametrize(
    "keys", [{"policy": "wfq"}, {"tenants": {"b": {"priority": -1}}}], ids=["wfq", "priority"]
)
def test_a_full_queue_makes_room_on_another_rank_as_one_engine_would(keys):
    keys = keys | {"overload": {"max_queued_requests": 3}, "preemption_threshold": 9}
    flood, quiet = queueing(0.1, 0.2, 0.3), queueing(0.4, tenant="b")
    assert refused(Server(flood, quiet, flags="--max-num-seqs 1", **keys).run()) == [[3], []]


def test_a_lowered_limit_spares_those_that_are_queued():
    server = Server(queueing(0.1, 0.2, 0.8), queueing(0.1, 0.2), flags="--max-num-seqs 1")
    server.run(until=0.5)
    server.settings = replace(server.settings, queue=QueueLimits(requests=3))
    assert refused(server.run()) == [[3], []]
