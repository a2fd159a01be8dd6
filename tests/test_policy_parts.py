"""The policy's parts, on plain data."""

import random
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascend_serving.scheduler.admission.memory import OutputLengths
from ascend_serving.scheduler.cost.model import CostModel, Work
from ascend_serving.scheduler.job import Job, Target
from ascend_serving.scheduler.order.base import Outlook
from ascend_serving.scheduler.order.deadline import MostDeadlines
from ascend_serving.scheduler.step.slack import TPOT_AIM, next_token_due


def device(work, tile=128):
    padded = -(-work.tokens // tile) * tile
    return 0.005 + 70e-6 * padded + 100e-9 * work.context + 4e-9 * work.pairs


def steps(count, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        decodes = rng.randint(1, 60)
        work = Work(decodes, context=decodes * rng.randint(500, 2000))
        yield work.with_chunk(rng.randint(0, 4000), rng.randint(16, 1500)), rng.gauss(1, 0.03)


def trained(cost=device):
    model = CostModel()
    for work, noise in steps(400):
        model.observe(work, cost(work) * noise)
    return model


def worst_error(model, cost=device):
    return max(abs(model.predict(work) / cost(work) - 1) for work, _ in steps(100, seed=1))


def test_the_cost_is_learned():
    assert worst_error(trained()) < 0.05


@pytest.mark.parametrize("tile", [1, 128])
def test_the_tile_is_learned(tile):
    assert trained(lambda work: device(work, tile)).tile == tile


def test_a_pause_is_ignored_even_as_the_first_step():
    model = CostModel()
    for index, (work, noise) in enumerate(steps(200)):
        model.observe(work, 30 if index in (0, 195) else device(work) * noise)
    assert worst_error(model) < 0.08


@pytest.mark.parametrize("factor", [2, 0.5])
def test_a_change_of_speed_is_caught_within_200_steps(factor):
    model = trained()
    for work, noise in steps(200, seed=2):
        model.observe(work, factor * device(work) * noise)
    assert worst_error(model, lambda work: factor * device(work)) < 0.1


def test_decode_steps_alone_show_that_prefill_has_slowed_too():
    model = trained()
    for index in range(120):
        work = Work(1 + index % 9, context=900 * (1 + index % 9))
        model.observe(work, device(work) * (1 if index < 100 else 2))
    assert worst_error(model, lambda work: 2 * device(work)) < 0.1


def test_graph_steps_are_padded_and_learned_apart_from_eager_ones():
    sizes = (1, 8, 32)
    model = CostModel(sizes)

    def cost(batch):
        padded = next((size for size in sizes if size >= batch), None)
        return 0.004 + 2e-4 * padded if padded else 0.06 + 1e-4 * batch

    for batch in list(range(1, 60)) * 5:
        model.observe(Work(batch), cost(batch))
    for batch in (1, 9, 32, 33, 50):
        assert model.predict(Work(batch)) == pytest.approx(cost(batch), rel=0.05)


def test_the_request_with_least_in_the_bank_sets_the_limit():
    def decoding(first, generated, tpot=0.05):
        return Job("", 0, 1, None, Target(20, tpot), first_token_at=first, generated=generated)

    jobs = [decoding(9, 100), decoding(10, 2), decoding(10, 1, tpot=0.001)]
    assert next_token_due(jobs, 10, fastest_step=0.01) == pytest.approx(10 + 0.1 * TPOT_AIM)


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 60)), min_size=1, max_size=7))
def test_deadline_order_meets_as_many_deadlines_as_any_order(rows):
    def met(jobs):
        end = count = 0
        for job in jobs:
            end += job.prefill
            count += end <= job.deadline
        return count

    jobs = [Job(str(i), 0, size, None, Target(ttft=due)) for i, (size, due) in enumerate(rows)]
    order = MostDeadlines(late_share=0.1)
    for job in jobs:
        order.put(job)
    chosen = list(order.candidates(Outlook(0, lambda _, tokens: tokens, 1, 0)))
    by_deadline = sorted(jobs, key=lambda job: job.deadline)
    best = max(met(subset) for n in range(len(jobs) + 1) for subset in combinations(by_deadline, n))
    assert sorted(job.id for job in chosen) == [job.id for job in jobs]
    assert met(chosen) == best


def test_the_first_few_short_answers_do_not_shrink_the_estimate():
    lengths = OutputLengths()
    for length in (3, 5, 8, 13):
        lengths.finished(length)
    assert lengths.remaining(1) > 200


def test_the_prefill_that_rides_for_free_is_learned():
    def floored(work):  # 285 tokens cost no more than one
        return max(0.0065, 0.0005 + 21e-6 * work.tokens) + 44e-9 * work.context

    model = trained(floored)
    for work, noise in steps(200):
        decodes = Work(work.decodes, context=work.context)
        model.observe(decodes, floored(decodes) * noise)
    assert 200 < model.free_tokens(Work(decodes=20, context=30_000)) < 300


def test_output_lengths_are_learned_and_a_preemption_raises_the_estimate():
    lengths = OutputLengths()
    for length in range(1, 201):
        lengths.finished(length)
    before = lengths.remaining(100)
    assert 40 <= before < 100
    lengths.back_off()
    assert lengths.remaining(100) > before
    assert lengths.remaining(5000) > 0
