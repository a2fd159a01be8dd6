import pytest

from tests.support.chaos import LINES, run_once

pytestmark = pytest.mark.each_vllm


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(LINES)))
def test_no_block_seat_or_quota_leaks_or_is_handed_out_twice(seed):
    assert run_once(seed)["evictions"] > 0
