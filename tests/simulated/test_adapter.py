"""The adapter's mechanics, against vLLM's real scheduler."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from ascend_serving.traces.run import Outcome
from tests.support.harness import MODES, Watched, ours, trace, watch

pytestmark = pytest.mark.each_vllm

OVERLAP = ["--async-scheduling", "--no-async-scheduling"]
requests = st.lists(
    st.tuples(st.floats(0, 1), st.integers(1, 2500), st.integers(1, 400)), min_size=1, max_size=14
)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", OVERLAP)
@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=12)
@given(
    rows=requests,
    aborts=st.dictionaries(st.integers(0, 120), st.integers(0, 13), max_size=5),
    order=st.sampled_from(["arrival", "deadline", "shortest", "prefix"]),
)
def test_every_request_ends_within_budgets_and_nothing_leaks(mode, overlap, rows, aborts, order):
    # With no room reserved for growth in a small cache, preemptions are common.
    replica = ours(
        f"{overlap} --max-num-seqs 6 --max-model-len 3072 --enable-prefix-caching",
        kv_tokens=3300,
        order=order,
        admission={"new_token_ratio": 0},
        **MODES[mode],
    )
    rows = sorted(rows)
    run = Watched(trace(*rows, prefixes=[[i % 2] for i in range(len(rows))]), replica)
    aborted = set()
    with run.clock():
        while run.advance():
            if str(victim := aborts.get(len(run.steps))) in run.scheduler.requests:
                run.scheduler.finish_requests(str(victim), RequestStatus.FINISHED_ABORTED)
                aborted.add(victim)
            assert sum(run.scheduler.get_request_counts()) == len(run.scheduler.requests)

    run.assert_nothing_held()
    for index, (record, row) in enumerate(zip(run.records, rows, strict=True)):
        assert index in aborted or (record.outcome, record.output_tokens) == (
            Outcome.COMPLETED,
            row[2],
        )
    for step in run.steps:
        assert sum(step.tokens.values()) <= run.scheduler.planner.settings.step_tokens
        assert len(step.tokens) <= 6
        assert not step.preempted & set(step.tokens)


@pytest.mark.parametrize("stage", ["queued", "prefilling", "decoding", "preempted"])
def test_an_abort_returns_everything(stage):
    replica = ours(
        "--max-num-seqs 2", kv_tokens=2600, chunk_size=256, admission={"new_token_ratio": 0}
    )
    run = Watched(trace((0, 1000, 900), (0, 1000, 900), (0, 100, 5)), replica)
    reached = {
        "queued": lambda request: request.status == RequestStatus.WAITING,
        "prefilling": lambda request: request.is_prefill_chunk,
        "decoding": lambda request: request.num_output_tokens > 3,
        "preempted": lambda request: request.status == RequestStatus.PREEMPTED,
    }[stage]
    run.until(lambda: "1" in run.requests and reached(run.requests["1"]))
    assert run.scheduler.finish_requests("1", RequestStatus.FINISHED_ABORTED)
    run.run()
    run.assert_nothing_held()
    assert [record.outcome is Outcome.COMPLETED for record in run.records] == [True, False, True]


def test_whole_prompts_go_first_and_decodes_never_starve():
    rows = [(0, 10, 200)] + [(0.1, 2047, 1)] * 3 + [(0.1, 1024, 2)] * 20
    run = watch(trace(*rows), ours("--max-model-len 2048", **MODES["whole"]))
    for index, (_, prompt, _) in enumerate(rows):
        assert run.steps[run.steps_of(index)[0]].tokens[index] == prompt
    decodes = run.steps_of(0)
    assert max(b - a for a, b in pairwise(decodes)) == 2


def test_chunks_fill_the_step_behind_the_decodes():
    run = watch(trace((0, 10, 100), (0.1, 2000, 1)), ours(OVERLAP[1], chunk_size=512))
    chunks = [run.steps[i].tokens for i in run.steps_of(1)]
    assert chunks == [{0: 1, 1: 511}] * 3 + [{0: 1, 1: 467}]
    assert run.records[1].token_times == [run.records[1].chunks[-1][1]]


def test_waiting_requests_are_counted_with_one_reason_each():
    run = Watched(trace(*[(0, 100, 50)] * 5), ours("--max-num-seqs 2"))
    run.until(lambda: len(run.steps) == 5)
    assert run.scheduler.get_request_counts() == (2, 3)
    assert run.scheduler.planner.waiting_reasons() == {"seats": 3}


def test_resetting_the_prefix_cache_restarts_running_requests():
    run = Watched(
        trace((0, 600, 30), (0, 3000, 30)),
        ours("--enable-prefix-caching --no-async-scheduling", chunk_size=512),
    )
    run.until(lambda: len(run.steps) == 4)
    assert run.scheduler.reset_prefix_cache(reset_running_requests=True)
    run.run()
    run.assert_nothing_held()
    assert [record.output_tokens for record in run.records] == [30, 30]


def test_a_half_done_prompt_keeps_its_lora_slot():
    def adapt(request):
        request.lora_request = LoRARequest(request.request_id, 1 + int(request.request_id), "path")

    replica = ours("--enable-lora --max-loras 1", chunk_size=256, order="shortest")
    run = watch(trace((0, 4000, 5), (0.05, 300, 40)), replica, on_request=adapt)
    assert all(len(step.tokens) <= 1 for step in run.steps)
    assert [record.output_tokens for record in run.records] == [5, 40]


def test_a_request_that_can_never_fit_fails_at_once_and_blocks_nobody():
    def enlarge(request):
        if request.request_id == "0":
            request.append_output_token_ids([0] * 3000)

    run = watch(
        trace((0, 100, 5), (0, 100, 5)),
        ours("--max-model-len 4096", kv_tokens=2048),
        on_request=enlarge,
    )
    assert [record.outcome for record in run.records] == [Outcome.REJECTED, Outcome.COMPLETED]
    assert "never_fits" in run.records[0].error
    run.assert_nothing_held()
