"""Steps overlap on the NPU under our scheduler, as they do under vLLM's."""

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from ascend_serving.config.launch.scheduler_choice import OUR_SCHEDULER
from tests.support.launch_lines import ON, S

LINES = {
    "whole prompts": ON,
    "chunks": ON | {"chunked_prefill_enabled": True},
    "priorities": ON | {"policy": "priority"},
}


def scheduler_config(model, keys, **arguments):
    from vllm_ascend.ascend_config import clear_ascend_config

    clear_ascend_config()
    args = EngineArgs(model=model, max_model_len=4096, additional_config={S: keys}, **arguments)
    return args.create_engine_config().scheduler_config


@pytest.mark.parametrize("keys", LINES.values(), ids=LINES)
def test_overlap_stays_on(qwen, keys):
    config = scheduler_config(qwen, keys)
    assert config.scheduler_cls == OUR_SCHEDULER and config.async_scheduling is True
    # Only this class plans a step while the last one's tokens are still on the card.
    assert issubclass(config.get_scheduler_cls(), AsyncScheduler)


def test_the_user_can_still_turn_it_off(qwen):
    assert scheduler_config(qwen, ON, async_scheduling=False).async_scheduling is False
