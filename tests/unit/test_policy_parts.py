"""The policy's parts, on plain data."""

import random

import pytest

from ascend_serving.scheduler.admission.memory import OutputLengths
from ascend_serving.scheduler.cost.model import CostModel, Work
from ascend_serving.scheduler.job import Job
from ascend_serving.scheduler.step.bids import Bids
from ascend_serving.scheduler.step.chunks import Chunks
from ascend_serving.scheduler.step.offers import NextStep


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
    step = Chunks(NextStep(model, Work(), 8192, 16), Bids(model, 0), seconds=0.065, pace=8192)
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
    step = NextStep(model, Work(decodes=20, context=30_000), 8192, 16)
    assert step.time(200) < 1.1 * step.plain < step.time(400)


def test_output_lengths_are_learned():
    lengths = OutputLengths()
    for length in range(1, 201):
        lengths.finished(length)
    assert 40 <= lengths.remaining(100) < 100
    assert lengths.remaining(5000) > 0


def test_the_floor_of_an_eager_step_is_learned():
    def eager(work):
        return max(0.08, device(work))

    model = trained(eager)
    assert worst_error(model, eager) < 0.05
    assert model.floor == pytest.approx(0.08, rel=0.03)


def test_steps_at_the_floor_do_not_hide_what_a_token_costs():
    """Nine steps in ten end at the floor, and decodes grow and shrink in between."""

    def eager(work):
        return max(0.185 * bool(work.prefill), 0.023 + 42e-6 * work.tokens + 25e-9 * work.context)

    model, rng = CostModel(), random.Random(0)
    for index in range(6000):
        batch = 20 + abs(index % 1400 - 700) // 8
        work = Work(batch, context=1300 * batch)
        if index % 10 == 0:
            for _ in range(rng.randint(1, 3) if index % 100 else rng.randint(5, 8)):
                work = work.with_chunk(0, rng.randint(600, 1200))
        model.observe(work, eager(work) * rng.gauss(1, 0.03))
    assert model.prefill_time(0, 900) == pytest.approx(900 * 42e-6, rel=0.1)
    work = Work(90, context=117_000)
    for _ in range(8):
        work = work.with_chunk(0, 900)
        assert model.predict(work) == pytest.approx(eager(work), rel=0.04)


def test_a_long_run_of_one_size_does_not_erase_the_others():
    model = trained()
    same = Work(30, context=40_000).with_chunk(0, 300)
    for _, noise in steps(5000, seed=3):
        model.observe(same, device(same) * noise)
    assert worst_error(model) < 0.08
