"""Bids, charges and the choice between them, on plain data."""

import copy
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascend_serving.scheduler.cost.model import CostModel, Work
from ascend_serving.scheduler.cost.usage import Usage
from ascend_serving.scheduler.job import Job, Target
from ascend_serving.scheduler.order.deadline import ByBid
from ascend_serving.scheduler.order.ranked import RankedQueue
from ascend_serving.scheduler.step.bids import Bids
from ascend_serving.scheduler.step.charges import expected_misses, merged, risks_of
from ascend_serving.scheduler.step.choice import Offer, Quote, best_length

TARGET = Target(2, 0.05, 20)
COST = CostModel()
for tokens in (128, 256, 512, 1024, 2048) * 8:
    COST.observe(Work().with_chunk(0, tokens), 0.005 + 1e-4 * tokens)


def job(arrival=0.0, prefill=1000, target=TARGET, **fields):
    made = Job("", arrival, prefill, None, target, fallback=TARGET, **fields)
    made.follow(TARGET)
    return made


def bids_at(now, *jobs, cost=COST):
    queue, bids = RankedQueue(), Bids(cost, now)
    for each in jobs:
        queue.put(each, each.arrival)
    bids.weigh_queue(queue, (), Usage(), free_places=256)
    return bids


def test_a_bid_rises_to_the_deadline_falls_there_and_has_no_limit_at_the_bound():
    prompt = job()
    early, near, lost, later, bound = (bids_at(t, prompt).rate(prompt) for t in (0, 1.8, 2, 15, 19))
    assert 0 < early < near > lost
    assert lost < later < bound / 1000


@pytest.mark.parametrize(("stall", "overdue_at"), [(0, 18.9), (1, 17.9), (600, 16.9)])
def test_a_prompt_keeps_a_recent_stall_in_hand_but_not_a_long_pause(stall, overdue_at):
    cost, prompt = copy.deepcopy(COST), job()
    cost.observe(Work().with_chunk(0, 1024), 0.1074 + stall)
    before, after = (bids_at(overdue_at + by, prompt, cost=cost) for by in (-0.1, 0.1))
    assert after.overdue and not before.overdue


def test_a_prompt_with_its_history_on_the_host_costs_what_it_would_once_loaded():
    cost = CostModel()
    for context, tokens in [(0, 512), (50_000, 1024), (100_000, 256), (20_000, 2048)] * 8:
        work = Work().with_chunk(context, tokens)
        cost.observe(work, 0.005 + 2e-5 * tokens + 3e-9 * work.pairs)
    bids = Bids(cost, 0)
    waiting, loaded = (job(0, 100_000, **{key: 80_000}) for key in ("on_host", "computed"))
    assert bids.work(waiting) == bids.work(loaded) > 3 * bids.work(job(0, 20_000))


def test_a_stall_is_forgotten():
    cost = copy.deepcopy(COST)
    for seconds in [1] + [0.01] * 6000:
        cost.observe(Work().with_chunk(0, 128), seconds)
    assert 0 < cost.stall < 0.1


def test_answers_that_have_yet_to_end_count_towards_the_mean_length():
    usage, running = Usage(), [job(generated=800)] * 10
    usage.answered(100)
    assert usage.answer_beside(running) > 800 > usage.answer
    for _ in range(1000):
        usage.answered(100)
    assert usage.answer_beside(running) == pytest.approx(100, rel=0.01)


def test_a_prompt_near_its_bound_lifts_those_ahead_of_it_and_none_behind():
    ahead, large, behind = job(0, 100), job(1, 100_000), job(11, 100)
    bids = bids_at(11, ahead, large, behind)
    assert bids.rate(ahead) >= bids.rate(large) > 1000 * bids.rate(behind)


@pytest.mark.parametrize("waited", [0, 0.5, 1, 5])
def test_a_small_prompt_soon_goes_before_a_large_one_whatever_its_age(waited):
    large, small, order = job(0, 8000), job(waited, 61), ByBid()
    for each in (large, small):
        order.put(each)
    assert list(order.candidates(bids_at(waited + 0.25, large, small))) == [small, large]


def charge(seconds, first=10.0, generated=1, short=0, urgency=0, target=TARGET):
    answer = job(9, target=target, first_token_at=first, generated=generated)
    risks = risks_of([answer], first + 0.02 * (generated - 1), 0.02, 200, short, urgency)
    return expected_misses(risks, seconds)


def test_an_answer_charges_nothing_while_it_is_ahead_and_never_more_than_its_miss():
    assert charge(2.9, generated=100) == 0 < charge(3.1, generated=100) < charge(0.5)
    assert charge(60) == pytest.approx(1)


def test_an_answer_that_missed_its_first_token_charges_nothing():
    assert charge(60, first=11.1) == 0


def test_an_answer_charges_less_when_it_will_not_end_soon_or_is_less_urgent():
    assert 0 < charge(0.3, short=100) < charge(0.3) / 2
    assert 0 < charge(0.3, urgency=1) < charge(0.3) / 10


def test_no_bid_of_less_urgent_prompts_buys_an_answers_target():
    overdue = job()
    assert charge(0.3, urgency=-1) > bids_at(1000, overdue).rate(overdue)


def test_a_clients_own_target_counts_only_if_it_leaves_time_for_prefill():
    assert charge(0.045, target=Target(2, 0.04)) > 0 == charge(0.045, target=Target(2, 0.02))


@given(st.lists(st.floats(-1, 3), max_size=200), st.floats(0, 2))
def test_merging_answers_never_lowers_their_charge(slacks, seconds):
    risks = [(slack, 0.5, 1.0) for slack in slacks]
    few = merged(risks, longest=2)
    assert len(few) <= 24
    assert expected_misses(few, seconds) >= expected_misses(risks, seconds) - 1e-9


OFFERS = tuple(Offer(0.02 + prefill, 0.1 * prefill, prefill) for prefill in (0.05, 0.1, 0.2, 0.4))


def decodes(slack, count=10):
    return Quote(risks=((slack, 0.5, count),), decodes=count, plain=0.02)


@pytest.mark.parametrize(("slack", "best"), [(0.03, 0), (0.08, 0.07), (0.3, 0.22), (9, 0.42)])
def test_a_low_bid_gets_the_slack_of_the_answers_on_any_rank(slack, best):
    assert best_length([decodes(slack)._replace(offers=OFFERS)], 1) == pytest.approx(best)
    assert best_length([Quote(OFFERS), decodes(slack), decodes(9)], 1) == pytest.approx(best)


def test_ranks_together_outbid_what_one_cannot():
    urgent = Quote((Offer(0.12, 0.1, 0.1),))
    assert best_length([urgent, decodes(0.02, count=1)], 1) == 0
    assert best_length([urgent, urgent, decodes(0.02, count=1)], 1) == 0.12


def test_with_nothing_to_decode_a_step_is_never_held_however_long():
    assert best_length([Quote((Offer(5, -1),), longest=0.1)], 1) == 5


@pytest.mark.parametrize(("waited", "best"), [(0, 0), (1.5, 0.16)])
def test_prompts_wait_to_share_a_fixed_cost_as_long_as_it_saves_the_answers(waited, best):
    quote = decodes(math.inf)._replace(offers=(Offer(0.16, 0.001, 0.01, waited),), allowed=10)
    assert best_length([quote], 1) == best
