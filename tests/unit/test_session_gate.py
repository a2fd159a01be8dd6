"""How long a cold session is kept out, where every block that it would take is about to be hit."""

from types import SimpleNamespace

import pytest

from ascend_serving.scheduler.admission.sessions import SessionGate
from ascend_serving.scheduler.job import Job, Target
from ascend_serving.scheduler.settings import Engine, Settings

LENGTH = 100_000  # the cache holds eight, and each takes 10 s to compute
ENGINE = Engine(256, 2048, LENGTH, 8 * LENGTH, int, int)
VIEW = SimpleNamespace(hits_at_stake=lambda *_: 1e6, hit_rate_when_fresh=lambda: 1)
COST = SimpleNamespace(prefill_time=lambda _, tokens: tokens / 1e4)


def cold(now):
    return Job("", now, LENGTH, None, fallback=Target(5, 0.08, 50), history=LENGTH)


def thrashing():
    """Eight sessions are held, and as many again have been computed over and over."""
    gate = SessionGate(ENGINE, VIEW, COST)
    gate.arrived(cold(0))
    gate.held = {cold(0): None for _ in range(8)}
    for _ in range(100):
        gate.started(cold(0), 0, 0)
    return gate


def wait_of(gate, job):
    gate.arrived(job)
    now = job.arrival
    while job in gate.held:
        gate.review(Settings(2048), [cold(0)], [], now := now + 1)
    return now - job.arrival


@pytest.mark.parametrize("others_leave", [False, True])
def test_a_hold_does_not_shrink_as_the_others_come_in(others_leave):
    gate = thrashing()
    if others_leave:
        gate.held.clear()
        gate.started(cold(0), 0, 0)
    assert wait_of(gate, cold(0)) == pytest.approx(1.35 * 160, rel=0.05)


def test_nobody_is_held_once_nothing_has_been_computed_again_for_a_while():
    assert wait_of(thrashing(), cold(450)) == 0
