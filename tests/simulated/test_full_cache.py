"""Agents whose sessions outgrow the KV cache, with and without host memory, in simulation."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from vllm.v1.request import RequestStatus

from ascend_serving.cli.flags import parse_simulated_line
from ascend_serving.engine.scheduling.status import describe
from ascend_serving.errors import UserError
from ascend_serving.planning.sizing import Sizing, costs_of
from ascend_serving.planning.trial import Held, Users
from ascend_serving.simulation.coasting import Coasting
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.replica import make_replica, stock_line
from ascend_serving.traces.clients import ClosedLoop
from ascend_serving.traces.run import Outcome, hit_rate
from ascend_serving.traces.sessions import Sessions, Turn, trace_of_turns
from tests.support.harness import PLAIN, Watched, ours, stock, trace, watch

FLAGS = "--enable-prefix-caching --max-model-len 30000"
SLO = {"ttft_ms": 2000, "tpot_ms": 80}
KV, BLOCK = 100_000, 512  # it holds six sessions
GIB = 4 * KV * PLAIN.kv_kib / 2**20


@cache
def sessions(**labels):
    """Turns of about 16,000 tokens, 2 s after a tool call or 60 s after an answer."""
    generator, turns = np.random.default_rng(0), []
    for name in range(40):
        pause = 0
        for prompt in range(14_000, 18_000, 200):
            calls_tool = generator.random() < 0.9
            ids = range(name << 10, (name << 10) + prompt // BLOCK + 1)
            turns.append(Turn(name, 0, pause, prompt, 20, calls_tool, ids))
            pause = (2 if calls_tool else 60) * generator.lognormal(0, 0.3)
    made = trace_of_turns(turns, BLOCK)
    names = made.labels["conversation"]
    more = {label: [of(name) for name in names] for label, of in labels.items()}
    return Sessions.of(replace(made, labels=made.labels | more), 30_000)


def agents(replica, users=24, turns=300, **labels):
    return watch(ClosedLoop(sessions(**labels), users, turns, 0), replica)


def worst_wait(records):
    return max(record.ttft for record in records)


@pytest.fixture(scope="module")
def collapsed():
    return agents(stock(FLAGS, KV), turns=100).result


@pytest.mark.slow
def test_sessions_that_outgrow_the_cache_take_turns_in_it(collapsed):
    run = agents(ours(FLAGS, KV, slo=SLO))
    assert hit_rate(collapsed.records) < 0.2 < 0.7 < hit_rate(run.result.records)
    assert run.result.rate > 2 * collapsed.rate
    assert all(record.outcome is Outcome.COMPLETED for record in run.records)
    assert worst_wait(run.records) < 100
    run.assert_nothing_held()


@pytest.mark.slow
def test_nobody_is_kept_out_until_max_wait_refuses_them():
    run = agents(ours(FLAGS, KV, slo=SLO, overload={"max_wait_ms": 60_000}), turns=150)
    assert all(record.outcome is Outcome.COMPLETED for record in run.records)


@pytest.mark.parametrize(("users", "keys"), [(4, {"slo": SLO}), (16, {})])
def test_nobody_is_kept_out_while_all_fit_or_with_no_target(users, keys):
    run = Watched(ClosedLoop(sessions(), users, 60, 0), ours(FLAGS, KV, **keys))
    with run.clock():
        while run.advance():
            assert not run.scheduler.planner.gate.held


def overflowing(replica, **labels):
    run = Watched(ClosedLoop(sessions(**labels), 24, 300, 0), replica)
    run.until(lambda: len(run.scheduler.planner.gate.held) >= 8)
    return run


@pytest.mark.each_vllm
def test_status_says_how_many_sessions_fit_and_wait_and_those_who_leave_are_forgotten():
    run = overflowing(ours(FLAGS, KV, slo=SLO))
    with run.clock():
        status = describe(run.scheduler)
    assert status["sessions_fit"] == pytest.approx(KV / 16_000, rel=0.1)
    assert (waiting := status["waiting"]["sessions"]) >= 8
    assert 7000 * waiting < status["sessions_short_tokens"] < 18_000 * waiting
    assert status["recomputed_s"] > 1
    with run.clock():
        run.scheduler.reconfigure(run.scheduler.planner.settings)
        assert describe(run.scheduler)["waiting"]["sessions"] == waiting
        run.scheduler.finish_requests(list(run.scheduler.requests), RequestStatus.FINISHED_ABORTED)
    run.assert_nothing_held()


@pytest.mark.slow
def test_a_session_that_lost_part_of_its_history_is_held_and_gives_up_the_rest():
    run = overflowing(ours(FLAGS, KV, slo=SLO))
    gate, partly_cached = run.scheduler.planner.gate, set()
    with run.clock():
        while run.advance():
            partly_cached |= {job for job in gate.held if job.cached > job.prefill / 2}
    assert partly_cached and np.median([job.cached for job in partly_cached]) < 1000


def test_long_prompts_that_wait_are_looked_up_less_often(monkeypatch):
    """One answer has the only seat, and eight prompts with its history wait."""
    rows = [(0, 16_384, 300)] + [(3, 16_500, 2)] * 8
    made = trace(*rows, prefixes=[list(range(32))] * len(rows))
    run = Watched(made, ours(f"{FLAGS} --max-num-seqs 1", KV, slo=SLO))
    run.until(lambda: len(run.scheduler.planner.waiting) == 8)
    view, found = run.scheduler.view, []
    lookup = view.lookup
    monkeypatch.setattr(
        view, "lookup", lambda job, **k: found.append(job.cached) or lookup(job, **k)
    )
    monkeypatch.setattr("ascend_serving.scheduler.policy._SEATS_FULL_SECONDS", 0)
    with run.clock():
        for _ in range(100):
            run.advance()
    assert 0 < sum(found) / 100 < 16_384 + 5000  # the next to start, and a few short ones' worth


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "label", "few", "many"),
    [("priority", "priority", -1, 0), ("wfq", "tenant", "quiet", "busy")],
)
def test_an_urgent_session_or_a_quiet_tenant_does_not_wait_for_the_others(policy, label, few, many):
    labels = {label: lambda name: many if name % 12 else few}
    records = agents(ours(FLAGS, KV, slo=SLO, policy=policy), **labels).result.records
    own, others = ([r for r in records if getattr(r, label) == value] for value in (few, many))
    assert len(own) > 10
    assert worst_wait(own) < worst_wait(others) / 3


@pytest.mark.each_vllm
def test_a_session_that_called_a_tool_outlasts_one_that_gave_its_answer():
    """The two end together, and either may be the older. The cache then has room for one."""
    rows, prefixes, calls_tool = [], [], []
    for lap in range(80):
        start, first = 100 * lap, 10 * lap
        tool, answer = ([first + n] * 1 + [first + n + 5] * 3 for n in (0, 1))
        pair = [(tool, True), (answer, False)][:: 1 if lap % 2 else -1]
        for second, (ids, calls) in zip(
            (0, 1, 2, 9), [*pair, ([], False), (tool, False)], strict=True
        ):
            rows.append((start + second, 2100, 2))
            prefixes.append(ids)
            calls_tool.append(calls)
    flags = "--enable-prefix-caching --max-model-len 2200"
    records = watch(
        trace(*rows, prefixes=prefixes, calls_tool=calls_tool), ours(flags, 4608)
    ).records
    assert [record.cached_tokens for record in records[3::4][-20:]] == [2048] * 20


@pytest.mark.slow
@pytest.mark.each_vllm
def test_with_host_memory_no_history_is_computed_twice(collapsed):
    run = agents(ours(FLAGS, KV, slo=SLO, cache={"host_gib": 2 * GIB}), turns=150)
    assert hit_rate(run.result.records) > 0.85 and run.result.rate > 3 * collapsed.rate
    assert run.scheduler.planner.gate.recomputed < 1
    run.assert_nothing_held()


def test_a_plan_counts_more_users_with_host_memory(monkeypatch):
    line = parse_simulated_line([*FLAGS.split(), "--additional-config", "@agents"])
    profile = PLAIN.model_copy(update={"kv_tokens": KV // 2})
    traffic = Users(sessions(), costs_of(line, profile, sessions().trace), 90)

    def fits(self, users, replica, *_):
        """In place of minutes of simulation."""
        tokens = replica.host_tokens or replica.profile.kv_tokens
        return Held(1, 0, 1, 1) if users * 16_000 <= tokens else None

    monkeypatch.setattr(Users, "holds", fits)
    sizing = Sizing(traffic, line, make_replica(line, profile))
    assert sizing.by_host_gib(sizing.ours()) == {0: 3, 13: 6, 49: 25}


def comes_back(laps):
    """Eight prompts in turn, for a cache that holds six."""
    rows = [(5 * n, 16_384 + 100, 2) for n in range(8 * laps)]
    return trace(*rows, prefixes=[[n % 8 * 100 + i for i in range(32)] for n in range(len(rows))])


@pytest.mark.each_vllm
@pytest.mark.parametrize("simulation", [Simulation, Coasting])
def test_a_load_takes_the_host_links_time(simulation):
    replica = stock(f"{FLAGS} --kv-offloading-size {GIB}", KV)
    last = simulation(comes_back(2), replica).run().records[-1]
    assert last.cached_tokens == 16_384
    assert last.ttft == pytest.approx(16_384 * PLAIN.host_us / 1e6 + 0.03, rel=0.2)


@pytest.mark.each_vllm
def test_over_a_slow_link_a_history_is_mostly_computed_again():
    replica = ours(FLAGS, KV, slo=SLO, cache={"host_gib": GIB, "eviction": "lru"})
    slow = replace(replica, profile=PLAIN.model_copy(update={"kv_tokens": KV, "host_us": 250}))
    run = watch(comes_back(4), slow)
    loads = [record for record in run.records[8:] if record.ttft > 3]
    assert 0 < len(loads) <= 5
    run.assert_nothing_held()


def test_vllms_scheduler_is_given_the_same_host_memory():
    line = parse_simulated_line(["--additional-config", "@agents"])
    for each in (line, stock_line(line, 2048)):
        assert make_replica(each, PLAIN).host_tokens == 4 * PLAIN.kv_tokens
    fitted = PLAIN.model_copy(update={"host_us": 0})
    assert make_replica(line, fitted).host_tokens is None
    with pytest.raises(UserError, match="Add kv_kib and host_us"):
        make_replica(parse_simulated_line(["--kv-offloading-size", "8"]), fitted)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_turn_goes_to_the_rank_that_holds_its_history(ranks):
    def hits(replica, ranks):
        profile = replica.profile.model_copy(update={"data_parallel_size": ranks})
        simulation = Simulation(ClosedLoop(sessions(), 8, 60, 0), replace(replica, profile=profile))
        simulation.run()
        return hit_rate(simulation.records)

    history = hits(ours(FLAGS, slo=SLO), 1)
    assert hits(stock(FLAGS), ranks) < 0.9 * history < hits(ours(FLAGS, slo=SLO), ranks)
