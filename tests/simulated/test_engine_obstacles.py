"""vLLM refuses some grants for reasons of its own. None of them may hang or stall a request."""

import math
from itertools import pairwise

import pytest

from ascend_serving.engine.compat.scheduler import ENDS_IN_BLOCK
from ascend_serving.engine.scheduling.status import describe
from ascend_serving.traces.run import Outcome
from tests.support.features import Extras, Featured, Features, equipped, run_with
from tests.support.harness import MODES, SLO, ours, stock, trace

pytestmark = pytest.mark.each_vllm

CACHING = "--enable-prefix-caching --max-model-len 32768"


def finished(run):
    run.assert_nothing_held()
    return [record.outcome is Outcome.COMPLETED for record in run.records]


def worst_wait(run):
    return max(record.ttft for record in run.records)


@pytest.mark.parametrize("keys", [{"order": "shortest"}, {"policy": "priority"}], ids=str)
def test_a_half_done_image_goes_on_past_one_that_waits_for_the_encoders_cache(keys):
    workload = trace((0, 14_010, 5), (0.3, 3010, 5), priority=[0, -1])
    images = {0: Extras(images=((0, 14_000, "a"),)), 1: Extras(images=((0, 3000, "b"),))}
    run = run_with(Features(encoder_cache=16_384), workload, ours(**keys), images)
    assert finished(run) == [True, True]
    assert sum(not step.tokens for step in run.steps) <= 3


def test_small_images_overtake_a_large_one_only_for_a_turn():
    rows = sorted([(0.21, 3100, 2), *((i / 10, 1600, 2) for i in range(300))])
    images = {
        index: Extras(images=((0, prompt - 100, str(index)),))
        for index, (_, prompt, _) in enumerate(rows)
    }
    run = run_with(Features(encoder_cache=3000), trace(*rows), ours(chunk_size=512), images)
    assert all(finished(run)) and run.records[3].ttft < 6


# With room for one image, only a vLLM that can end a chunk inside a block serves the prompt.
@pytest.mark.parametrize(
    ("cache", "outcomes"), [(1000, [ENDS_IN_BLOCK.exists]), (1500, [True, True])]
)
def test_a_block_that_needs_two_images_at_once_never_hangs(cache, outcomes):
    workload = trace(*[(i / 20, 2000 - 400 * i, 2) for i in range(len(outcomes))])
    images = {i: Extras(images=((0, 700, f"{i}a"), (700, 700, f"{i}b"))) for i in range(2)}
    features = Features("mamba", 256, encoder_cache=cache)
    run = run_with(features, workload, ours(CACHING, chunk_size=256, order="shortest"), images)
    assert finished(run) == outcomes


@pytest.mark.parametrize("keys", [{}, {"slo": SLO}], ids=str)
def test_a_hybrid_models_block_may_be_larger_than_the_chunk(keys):
    features = Features("mamba", block=2096, budget=8192)
    run = run_with(features, trace((0, 5000, 5), (0, 50, 5)), ours(CACHING, **keys))
    assert finished(run) == [True, True]


def test_whole_blocks_are_not_held_up_by_the_decodes_target():
    features, workload = Features("mamba", 2048, budget=16_384), trace(*[(0, 10_000, 300)] * 4)
    theirs, run = (
        run_with(features, workload, r) for r in (stock(CACHING), ours(CACHING, slo=SLO))
    )
    # The first answer keeps its target, which vLLM's does not, and the others pay a second for it.
    assert run.records[0].tpot <= 0.05 and worst_wait(run) < worst_wait(theirs) + 1.5


def test_a_hybrid_models_chunk_ends_where_the_shared_prefix_does():
    workload = trace(*[(i, 2200, 2) for i in range(4)], prefixes=[[1, 2]] * 4)
    run = run_with(Features("mamba", 512, budget=8192), workload, ours(CACHING, chunk_size=8192))
    assert [record.cached_tokens for record in run.records] == [0, 0, 1024, 1024]


def test_a_request_that_a_connector_never_answers_gets_503_and_holds_up_nobody():
    replica = ours(overload={"max_wait_ms": 10_000})
    extras = {0: Extras(ask_again_seconds=math.inf)}
    run = run_with(Features(kv_role="kv_both"), trace(*[(0, 3000, 5)] * 6), replica, extras)
    assert finished(run) == [False] + [True] * 5
    assert "waited_too_long" in run.records[0].error and run.now < 11


def test_base_requests_pass_an_adapter_that_waits_for_its_turn():
    rows = [(i / 5, 200, 100) for i in range(150)]
    extras = {i: Extras(lora=2 if i == 3 else i % 2) for i in range(150)}
    run = run_with(Features(max_loras=1), trace(*rows), ours(slo=SLO), extras)
    assert all(finished(run))
    assert max(record.ttft for record in run.records[::2]) < 0.2
    assert run.records[3].ttft < 8


def test_adapters_that_alternate_still_run_in_batches():
    workload, extras = trace(*[(0, 100, 100)] * 60), {i: Extras(lora=1 + i % 2) for i in range(60)}
    theirs, run = (run_with(Features(max_loras=1), workload, r, extras) for r in (stock(), ours()))
    assert run.now < 1.1 * theirs.now


@pytest.mark.parametrize(("prompt", "drafts"), [(3900, 0), (3967, 3)])
def test_a_request_that_outgrows_the_pool_is_refused_and_holds_up_nobody(prompt, drafts):
    features = Features(blocks=32, drafts=drafts)
    workload = trace((0, prompt, 4090 - prompt), (0.1, 100, 5))
    run = run_with(features, workload, ours("--max-model-len 4096 --async-scheduling"))
    assert finished(run) == [False, True] and "never_fits" in run.records[0].error


def test_the_simulator_names_a_request_that_hangs_vllm():
    run = run_with(Features(blocks=32), trace((0, 3900, 150)), stock("--max-model-len 4096"))
    assert run.records[0].error == "the scheduler hung on it"


def test_a_decode_node_does_not_charge_remote_prompts_as_prefill():
    rows = [(i / 50, 4000, 20) for i in range(200)]
    extras = dict.fromkeys(range(200), Extras(remote_tokens=3999, load_seconds=0.1))
    features = Features(kv_role="kv_consumer", blocks=8000)
    theirs, run = (run_with(features, trace(*rows), r, extras) for r in (stock(), ours(slo=SLO)))
    assert worst_wait(run) < 1.1 * worst_wait(theirs)


@pytest.mark.parametrize(
    ("mode", "features"),
    [("whole", Features(drafts=2)), ("slo", Features("mamba", 1024, budget=2048, drafts=2))],
)
def test_no_decode_skips_a_step_while_speculating(mode, features):
    replica = ours("--enable-prefix-caching --max-model-len 2048", **MODES[mode])
    run = run_with(features, trace((0, 10, 200), *[(0.1, 2046, 2)] * 4), replica)
    assert all(finished(run))
    assert {b - a for a, b in pairwise(run.steps_of(0))} == {1}


@pytest.mark.parametrize("role", ["kv_producer", "kv_both"])
def test_nobody_is_displaced_with_a_last_token_in_flight(role):
    rows = [(i / 40, 400, 1) for i in range(60)]
    workload = trace(*rows, priority=[-(i % 3 == 2) for i in range(60)])
    extras = dict.fromkeys(range(60), Extras(limited=True))
    replica = ours("--max-num-seqs 2", policy="priority", chunk_size=256)
    run = run_with(Features(kv_role=role), workload, replica, extras)
    connector = run.scheduler.connector
    assert len(connector.handed_over) == 60
    # A prefill node never preempts. Elsewhere, the connector hears of each one that is displaced.
    displaced = {str(request) for step in run.steps for request in step.preempted}
    assert connector.preempted == displaced and bool(displaced) == (role == "kv_both")


@pytest.mark.parametrize(("layers", "blocks"), [("full", 9), ("mamba", 14), ("window", 18)])
def test_blocks_are_counted_as_vllm_counts_them(layers, blocks):
    features = Features(layers, drafts=3)
    run = Featured(trace((0, 1, 1)), equipped(ours(CACHING), features), features)
    assert run.scheduler.planner._engine.blocks_for(1023) == blocks


def test_a_late_request_that_has_no_seat_waits_for_seats():
    run = Featured(trace(*[(0, 50, 900)] * 3), ours("--max-num-seqs 2", slo=SLO), Features())
    run.until(lambda: run.now > 5)
    assert describe(run.scheduler)["waiting"] == {"seats": 1, "input": 0}


def test_a_request_that_time_cannot_help_does_not_cost_others_their_target():
    rows = [(0, 3000, 5), *((i / 2, 2000, 20) for i in range(30))]
    replica = ours(slo=SLO | {"max_ttft_ms": 3000}, overload={"max_wait_ms": 16_000})
    extras = {0: Extras(ask_again_seconds=math.inf)}
    run = run_with(Features(kv_role="kv_both"), trace(*rows, (14, 8000, 1)), replica, extras)
    assert max(record.tpot for record in run.records[1:]) <= 0.05
