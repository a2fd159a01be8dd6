import pytest

from tests.support.against_vllm import run_once

pytestmark = pytest.mark.each_vllm

MORE = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(15, 120)]
ONCE_HUNG = [240, 353, 561, 731, 881]


@pytest.mark.parametrize("seed", [*range(15), *ONCE_HUNG, *MORE])
def test_whatever_vllm_finishes_we_finish_with_no_idle_step_or_leak(seed):
    assert run_once(seed)["steps"] > 0
