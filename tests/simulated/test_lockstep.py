"""Ranks in lock-step on the virtual clock, under vLLM's own scheduler."""

from itertools import pairwise

import pytest

from ascend_serving.traces.run import Outcome
from tests.support.harness import stock, trace
from tests.support.ranks import in_lockstep


def simulate(flags, *rows, ranks=2):
    return in_lockstep(trace(*rows), stock(flags), ranks, noise=0)


@pytest.mark.each_vllm
@pytest.mark.parametrize("overlap", ["--async-scheduling", "--no-async-scheduling"])
def test_one_ranks_prefill_holds_up_the_others_decode(overlap):
    decoding, other = simulate(overlap, (0, 100, 60), (0.5, 100, 1)).run().records
    times = decoding.token_times
    gaps = sorted(later - earlier for earlier, later in pairwise(times))
    assert gaps[-1] == pytest.approx(0.12) and gaps[-2] < 0.02
    ((start, end),) = other.chunks
    assert end - start == pytest.approx(0.12) and end in times


def test_a_burst_is_spread_over_the_ranks_and_prefilled_at_once():
    run = simulate("--max-num-batched-tokens 1024", *[(0, 1000, 3)] * 4, ranks=4).run()
    assert len({record.token_times[0] for record in run.records}) == 1
    assert run.switches["data_parallel_size"] == 4


def test_a_request_goes_to_the_rank_with_the_fewest():
    simulation = simulate("", (0, 100, 500), (0, 100, 2), (1, 100, 500))
    with simulation.clock():
        while simulation.now < 1.5:
            simulation.advance()
    assert [list(rank.requests) for rank in simulation.schedulers] == [["0"], ["2"]]


def test_the_prefill_interval_puts_the_ranks_prefill_in_the_same_steps():
    rows = (0, 100, 200), (0, 100, 200), (0.3, 100, 2), (0.5, 100, 2)
    *_, third, fourth = simulate("--prefill-schedule-interval 64", *rows).run().records
    assert third.chunks == fourth.chunks


def test_a_request_that_is_too_long_fails_alone():
    run = simulate("--max-model-len 256", (0, 300, 5), (9, 100, 5)).run()
    assert [record.outcome for record in run.records] == [Outcome.ERROR, Outcome.COMPLETED]
