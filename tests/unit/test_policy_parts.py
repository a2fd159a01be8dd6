"""The policy's parts, on plain data."""

import math
import random
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascend_serving.scheduler.admission.memory import OutputLengths
from ascend_serving.scheduler.cost.model import CostModel, Work
from ascend_serving.scheduler.job import Job, Target
from ascend_serving.scheduler.order.base import StepForecast
from ascend_serving.scheduler.order.deadline import MostDeadlines
from ascend_serving.scheduler.step.budget import Allowance
from ascend_serving.scheduler.step.chunks import Chunks
from ascend_serving.scheduler.step.efficiency import NextStep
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


@pytest.mark.parametrize("tile", [128, 320, 512])
def test_a_chunk_ends_where_the_cost_steps_up(tile):
    model = trained(lambda work: device(work, tile))
    step = Chunks(NextStep(model, Work(), 8192, 16), start=0, allowance=Allowance(0.068), pace=8192)
    assert step.offer(Job("", 0, 5000, None)) == {128: 768, 320: 640, 512: 512}[tile]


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
    for index in range(240):
        work = Work(1 + index % 9, context=900 * (1 + index % 9))
        model.observe(work, device(work) * (1 if index < 200 else 2))
    assert worst_error(model, lambda work: 2 * device(work)) < 0.1


def test_a_growing_batch_on_experts_is_not_taken_for_a_change_of_speed():
    def experts(work):
        return device(work, tile=1) + 0.025 * (1 - (15 / 16) ** (4 * work.tokens))

    model = trained(experts)
    for batch in range(1, 50):
        work = Work(batch, context=1200 * batch)
        for _ in range(12):
            model.observe(work, experts(work))
    assert worst_error(model, experts) < 0.15


def test_a_plain_step_is_never_expected_to_outlast_one_with_a_small_chunk():
    """The only plain steps so far had one decode, which says nothing of a hundred."""
    model = trained()
    for _ in range(3):
        model.observe(Work(1, context=200), device(Work(1, context=200)))
    decodes = Work(100, context=20_000)
    assert NextStep(model, decodes, 8192, 16).plain < 1.1 * device(decodes)


def test_a_steady_batch_is_not_charged_the_fixed_cost_of_its_steps():
    model = CostModel()
    for work, noise in steps(400):
        work = work._replace(decodes=8)
        model.observe(work, (0.03 + device(work)) * noise)
    assert model.decode_time(8, 0) < 3 * 8 * 70e-6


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


def decoding(first, generated, tpot=0.05):
    job = Job("", 0, 1, None, Target(20, tpot), first_token_at=first, generated=generated)
    job.fallback = Target(20, 0.05)
    job.deadline = 20
    return job


def due(*jobs, now=10, own_targets=True):
    return next_token_due(jobs, now, 0.01, 0.24, own_targets, TPOT_AIM, repaid_by=0)


def test_the_request_with_least_in_the_bank_sets_the_limit():
    assert due(decoding(9, 100), decoding(10, 2)) == pytest.approx(10 + 0.1 * TPOT_AIM)


@pytest.mark.parametrize(("max_tokens", "last"), [(None, 20), (500, 20), (12, 12)])
@pytest.mark.parametrize("generated", [1, 5, 11])
def test_plain_steps_repay_a_loan_by_the_end_of_a_short_answer(generated, max_tokens, last):
    job = decoding(10, generated)
    job.max_tokens = max_tokens
    next_token = next_token_due([job], 10, 0.01, 0.24, True, 1, repaid_by=20)
    assert next_token + (last - generated - 1) * 0.01 == pytest.approx(10 + (last - 1) * 0.05)


def test_only_a_target_that_can_still_be_met_binds():
    assert due(decoding(9, 10)) < 10
    assert due(decoding(5, 10)) == due(decoding(21, 1), now=21) == math.inf


def test_a_lost_target_of_its_own_falls_back_to_the_tenants():
    tenants = pytest.approx(10 + 0.05 * TPOT_AIM)
    assert due(decoding(10, 1, tpot=0.02)) == pytest.approx(10 + 0.02 * TPOT_AIM)
    assert due(decoding(10, 1, tpot=0.02), own_targets=False) == tenants
    assert due(decoding(10, 1, tpot=0.001)) == tenants


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 60)), min_size=1, max_size=7))
def test_deadline_order_meets_as_many_deadlines_as_any_order(rows):
    def met(jobs):
        end = count = 0
        for job in jobs:
            end += job.prefill
            count += end <= job.deadline
        return count

    jobs = [Job(str(i), 0, size, None, deadline=due) for i, (size, due) in enumerate(rows)]
    for job in jobs:
        job.fallback = Target(ttft=job.deadline)
    order = MostDeadlines()
    for job in jobs:
        order.put(job)
    chosen = list(order.candidates(StepForecast(0, lambda _, tokens: tokens, 1, 0)))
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
    assert 200 < NextStep(model, Work(decodes=20, context=30_000), 8192, 16).cheap_chunk < 330


def test_output_lengths_are_learned():
    lengths = OutputLengths()
    for length in range(1, 201):
        lengths.finished(length)
    assert 40 <= lengths.remaining(100) < 100
    assert lengths.remaining(5000) > 0


def test_the_floor_of_an_eager_step_is_learned():
    def eager(work):
        return max(0.08, device(work))

    assert worst_error(trained(eager), eager) < 0.15


def test_a_long_run_of_one_size_does_not_erase_the_others():
    model = trained()
    same = Work(30, context=40_000).with_chunk(0, 300)
    for _, noise in steps(5000, seed=3):
        model.observe(same, device(same) * noise)
    assert worst_error(model) < 0.08
