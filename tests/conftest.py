import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.models import write_config

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
# On a busy machine, threads that wait for each other make an engine many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# These need the environment that scripts/test-npu-stack builds.
collect_ignore = [] if os.environ.get("NPU_STAND_INS") else ["npu"]


def pytest_collection_modifyitems(items):
    from ascend_serving.ops.device import detect_device

    gc.freeze()  # or every full collection would walk all that vLLM has imported
    present = detect_device().device.value
    for item in items:
        for card in ("npu", "cuda"):
            if item.get_closest_marker(card) and present != card:
                item.add_marker(pytest.mark.skip(reason=f"this machine has no {card} device"))


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A Qwen2 model folder with no weights."""
    return write_config(tmp_path_factory.mktemp("qwen"))
