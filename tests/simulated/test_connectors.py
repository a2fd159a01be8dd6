"""Requests that wait for a KV connector, for more input, or for a paused engine."""

from statistics import median

import pytest

from ascend_serving.engine.compat.scheduler import ALIGNMENT, BLOCKS_KEPT, LOAD_LIMIT
from ascend_serving.engine.scheduling.status import describe
from ascend_serving.traces.run import Outcome
from tests.support.features import Extras, Featured, Features, equipped, run_with
from tests.support.harness import SLO, ours, stock, trace

pytestmark = pytest.mark.each_vllm

STORE, DECODE_NODE = Features(kv_role="kv_both"), Features(kv_role="kv_consumer")


def prepared(features, workload, replica, extras=None):
    return Featured(workload, equipped(replica, features), features, extras)


def served(run):
    run.assert_nothing_held()
    return [record.outcome is Outcome.COMPLETED for record in run.records]


def remote(prompt, seconds=0.05, **more):
    return Extras(remote_tokens=prompt - 1, load_seconds=seconds, from_prefill_node=True, **more)


def test_a_load_takes_no_seat_until_it_lands():
    rows = [(i / 2, 2000, 250) for i in range(30)]
    extras, flags = dict.fromkeys(range(30), remote(2000, 3)), "--max-num-seqs 12"
    theirs, run = (
        run_with(DECODE_NODE, trace(*rows), replica, extras)
        for replica in (stock(flags), ours(flags, slo=SLO))
    )
    waits = [median(record.ttft for record in each.records) for each in (run, theirs)]
    assert all(served(run)) and waits[0] < min(3.1, 1.01 * waits[1])


def test_loads_overlap_the_wait_for_a_seat_but_only_a_batch_ahead():
    extras = dict.fromkeys(range(2, 8), remote(500, 0.5))
    workload = trace(*[(0, 50, 60)] * 2, *[(0.1, 500, 40)] * 6)
    run = prepared(DECODE_NODE, workload, ours("--max-num-seqs 2"), extras)
    run.until(lambda: run.now > 0.8)
    assert len(run.scheduler.planner.landed) == 2
    assert describe(run.scheduler)["waiting"] == {"seats": 6, "input": 0}
    run.run()
    assert all(served(run))
    assert run.records[2].token_times[0] < run.records[0].token_times[-1] + 0.1


def test_loads_are_not_promised_the_blocks_that_they_share_with_a_victim():
    """Two prompts of 17 blocks do not fit in 32, though one shares 8 with background work."""
    workload = trace((0, 1100, 40), (0.3, 2100, 2), (0.31, 2100, 2), prefixes=[[1, 2], [], [1, 2]])
    extras = {
        0: Extras(keys={"background": True}, limited=True),
        1: Extras(remote_tokens=256, load_seconds=0.5, limited=True),
        2: Extras(remote_tokens=2048, load_seconds=0.5, limited=True),
    }
    replica = ours("--enable-prefix-caching --max-model-len 4096 --no-async-scheduling")
    assert all(served(run_with(Features(kv_role="kv_both", blocks=33), workload, replica, extras)))


@pytest.mark.skipif(not LOAD_LIMIT.exists, reason="this vLLM has no limit on loads")
def test_a_limit_on_loads_is_kept_and_holds_up_no_other_prompt():
    features = Features(kv_role="kv_both", load_limits=(2, None))
    extras = dict.fromkeys(range(4), remote(500, 1))
    run = run_with(features, trace(*[(0, 500, 2)] * 5), ours(), extras)
    assert [round(record.ttft) for record in run.records] == [1, 1, 2, 2, 0]


@pytest.mark.skipif(not LOAD_LIMIT.exists, reason="this vLLM takes every load")
def test_a_load_that_vllm_declines_is_computed_within_its_grants():
    def decline(request):
        request.prefix_cache_hit_limit = 0

    workload = trace((0, 50, 30), (0.1, 2000, 2))
    replica = equipped(ours("--max-num-seqs 1", chunk_size=512), STORE)
    run = Featured(workload, replica, STORE, {1: remote(2000)}, on_request=decline)
    run.run()
    assert all(served(run)) and max(len(step.tokens) for step in run.steps) == 1
    assert sum(step.tokens.get(1, 0) for step in run.steps) >= 2000


@pytest.mark.parametrize("features", [DECODE_NODE, STORE], ids=["decode node", "both roles"])
def test_a_remote_prompt_starts_or_is_refused_well_before_its_blocks_are_freed(
    features, monkeypatch
):
    monkeypatch.setenv(BLOCKS_KEPT.name, "6")
    rows = [(i / 4, 500, 40) for i in range(36)]
    extras = {i: remote(500, keys={"background": i % 9 == 8}) for i in range(36)}
    run = run_with(features, trace(*rows), ours("--max-num-seqs 2", slo=SLO), extras)
    fetched = run.scheduler.connector.fetched_at
    for index, (record, is_served) in enumerate(zip(run.records, served(run), strict=True)):
        assert is_served or "waited_too_long" in record.error
        assert fetched.get(str(index), run.ended_at[index]) < record.arrival + 3.1
    assert not served(run)[8]


@pytest.mark.parametrize("grammar", [None, 1])
def test_a_remote_prompt_is_not_fetched_after_a_long_pause(grammar):
    extras = {0: remote(500, grammar_seconds=grammar)}
    run = prepared(DECODE_NODE, trace((0, 500, 5)), ours(), extras)
    with run.clock():
        run._send()
        run._read_inbox(run.group.ranks[0])
    run.now = BLOCKS_KEPT.get()
    run.run()
    assert served(run) == [False] and not run.scheduler.connector.fetched_at


@pytest.mark.parametrize("seats", [1, 4])
def test_a_pause_that_waits_drains_the_loads_and_starts_nothing_else(seats):
    workload = trace((0, 500, 5), (0, 500, 5), (0.2, 500, 5))
    extras = dict.fromkeys(range(2), remote(500, 1))
    replica = ours(f"--enable-prefix-caching --max-num-seqs {seats}")
    run = prepared(DECODE_NODE, workload, replica, extras)
    run.at(0.1, run.drain)
    run.until(lambda: run.now > 0.1 and not run.scheduler.view.is_paused() and run.steps_of(0))
    assert [record.output_tokens for record in run.records] == [5, 5, 0]
    run.run()
    assert all(served(run))


def test_a_paused_engine_refuses_on_time_and_takes_no_step_for_it():
    replica = ours(overload={"max_wait_ms": 2000, "max_queued_requests": 1})
    run = prepared(Features(), trace((0, 50, 60), (1, 50, 5), (1.5, 50, 5)), replica)
    run.at(0.5, lambda: run.pause(10))
    run.until(lambda: run.now > 2)
    assert describe(run.scheduler)["waiting"] == {"paused": 1, "input": 0}
    run.run()
    assert served(run) == [True, False, False] and run.records[0].output_tokens == 60
    assert "queue_full" in run.records[2].error and run.ended_at[2] == 1.5
    assert "waited_too_long" in run.records[1].error and run.ended_at[1] == pytest.approx(3)
    assert all(step.tokens for step in run.steps[: run.steps_of(0)[-1]])


@pytest.mark.parametrize(
    "extra",
    [Extras(), Extras(remote_tokens=512), Extras(remote_tokens=512, load_seconds=0.02)],
    ids=["miss", "hit", "load"],
)
def test_a_connector_is_asked_about_once_for_each_prompt_however_long_it_is_held(extra):
    rows = [(i / 5, 1500, 60) for i in range(50)]
    replica = equipped(ours(slo=SLO | {"tpot_ms": 35}), STORE)
    run = Featured(trace(*rows), replica, STORE, dict.fromkeys(range(50), extra))
    run.profile = run.profile.model_copy(update={"prefill_floor_ms": 80})
    run.run()
    assert all(served(run)) and run.scheduler.connector.lookups.total() <= 52


def test_lookups_overlap_the_wait_for_memory():
    features = Features(kv_role="kv_both", blocks=33)
    workload = trace(*[(0.5 * i, 3000, 30) for i in range(12)])
    slow, at_once = (
        run_with(features, workload, ours("--max-model-len 4096"), dict.fromkeys(range(12), extra))
        for extra in (Extras(lookup_seconds=0.4), Extras())
    )
    # Only the first prompt has nothing else to wait for.
    assert all(served(slow)) and slow.now < at_once.now + 0.5


@pytest.mark.parametrize(("seats", "blocks"), [(4, None), (8, 35)], ids=["seats", "memory"])
def test_idle_sessions_yield_what_a_request_needs_and_keep_their_history(seats, blocks):
    rows = [(0, 1000, 5)] * 4 + [(3, 1000, 5)]
    extras = dict.fromkeys(range(4), Extras(turns=((8, 20),), idles_for=0))
    replica = ours(f"--max-num-seqs {seats} --max-model-len 4096", slo=SLO)
    run = run_with(Features(blocks=blocks), trace(*rows), replica, extras)
    assert all(served(run)) and run.records[4].ttft < 0.2
    assert sum(len(step.preempted) for step in run.steps[: run.steps_of(4)[-1] + 1]) == 1
    assert [record.output_tokens for record in run.records] == [10] * 4 + [5]


def test_each_turn_of_a_session_has_its_own_clock_and_verdict():
    extras = {0: Extras(turns=((5, 20), (5, 20)), idles_for=5)}
    replica = ours(slo=SLO, overload={"max_wait_ms": 1000}, tenants={"*": {"max_running": 1}})
    run = run_with(Features(), trace((0, 100, 5), (2, 100, 5)), replica, extras)
    account = run.scheduler.planner.ledger.of("*")
    assert all(served(run)) and (account.met, account.missed, account.deferred) == (4, 0, 0)
    assert max(run.turn_waits[0]) < 0.1


@pytest.mark.skipif(not ALIGNMENT.exists, reason="this vLLM takes chunks of any size")
def test_a_model_that_takes_aligned_chunks_gets_them_even_after_a_full_hit():
    rows = [(0, 10, 300), (0.1, 1025, 2), (3, 1025, 2), (3, 65, 2)]
    workload = trace(*rows, prefixes=[[], [1, 2], [1, 2], []])
    replica = ours("--enable-prefix-caching", slo=SLO | {"itl_ms": 1})
    run = run_with(Features(alignment=64), workload, replica)
    assert all(served(run)) and run.records[2].cached_tokens == 896
    assert max(record.ttft for record in run.records) < 1
