"""What the request log and `profile` learn by watching a real scheduler."""

from dataclasses import replace

import pytest
from vllm.config import SchedulerConfig

from ascend_serving.engine.protocol import waited_for
from ascend_serving.engine.scheduling import observer
from ascend_serving.engine.scheduling.status import describe_steps
from ascend_serving.scheduler.cost.model import Work
from tests.support.harness import ours, stock, trace, watch


@pytest.fixture
def waits(monkeypatch):
    """Observes each scheduler that is made, and gathers the reasons that its outputs carry."""
    reasons, original = {}, SchedulerConfig.get_scheduler_cls

    def observed(self):
        class Reading(observer.observed(original(self))):
            def update_from_output(self, *args, **kwargs):
                outputs = super().update_from_output(*args, **kwargs)
                for output in (each for batch in outputs.values() for each in batch.outputs):
                    reasons.setdefault(int(output.request_id), waited_for(output))
                return outputs

        return Reading

    monkeypatch.setattr(SchedulerConfig, "get_scheduler_cls", observed)
    return reasons


@pytest.mark.parametrize("overlap", ["--async-scheduling", "--no-async-scheduling"])
def test_vllms_steps_are_timed_without_the_idle_time_between_them(waits, overlap):
    replica = stock(f"--max-num-batched-tokens 512 {overlap}")
    replica = replace(replica, profile=replica.profile.model_copy(update={"noise": 0}))
    run = watch(trace((0, 900, 9), (0.1, 300, 5), (50, 700, 3)), replica)
    steps = describe_steps(run.scheduler)["steps"]
    assert sum(step["prefill"] for step in steps) == 1900
    assert sum(step["decodes"] for step in steps) >= 8 + 4 + 2
    for step in steps:
        seconds = step.pop("seconds")
        assert seconds == pytest.approx(replica.profile.seconds(Work(**step)), abs=0.002)


def test_a_request_is_told_the_reason_that_it_waited_longest_for(waits):
    # The second waits long for the one seat, and then briefly for its prompt's chunks.
    rows = (0, 10, 60), (0.1, 900, 2), (50, 900, 2), (60, 10, 2)
    run = watch(trace(*rows), ours("--max-num-seqs 1", chunk_size=512))
    assert waits == {0: None, 1: "seats", 2: "step_tokens", 3: None}
    assert not run.scheduler.observer._seconds and not run.scheduler.observer._reasons
