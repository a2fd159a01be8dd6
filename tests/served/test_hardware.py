"""For owners of a card: `pytest -m npu` or `pytest -m cuda`. Skipped everywhere else."""

from functools import partial

import pytest
import torch

from ascend_serving.ops.device import Device
from ascend_serving.ops.race import race
from ascend_serving.ops.registry import implementation
from tests.served.test_generation import reference, run_engines
from tests.support.models import write_model
from tests.support.op_cases import assert_agrees, assert_compiles, each_case, each_op

pytestmark = pytest.mark.parametrize(
    "card",
    [pytest.param("npu", marks=pytest.mark.npu), pytest.param("cuda", marks=pytest.mark.cuda)],
)


@each_case
def test_ops_agree_with_the_reference(card, case):
    assert_agrees(case, Device(card), card)


@each_op
def test_ops_survive_torch_compile(card, case):
    assert_compiles(case, Device(card), card)


@each_op
def test_ops_survive_graph_capture(card, case):
    function, inputs = implementation(case.op, Device(card)), case.inputs(8, card)
    module = torch.get_device_module(card)
    function(*inputs)
    graph = module.NPUGraph() if card == "npu" else module.CUDAGraph()
    with module.graph(graph):
        captured = function(*inputs)
    inputs[case.op == "rope"].mul_(-0.5)
    graph.replay()
    torch.testing.assert_close(captured, function(*inputs))


@each_op
def test_the_race_tells_one_call_from_three(card, case):
    function = implementation(case.op, Device(card))

    def thrice(*inputs):
        return [function(*inputs) for _ in range(3)]

    heats = race(thrice, function, partial(case.inputs, device=card), card)
    assert all(heat.lost for heat in heats)


def test_a_short_generation(card, tmp_path, pytestconfig):
    model = write_model(tmp_path, "Qwen2")
    job = {"model": model, "mode": "slo", "dtype": "float16"}
    jobs = {card: job | {"environment": {"ASCEND_SERVING_OPS": "on"}}}
    result = run_engines(jobs, pytestconfig.rootpath, tmp_path)(card)
    assert f"Ops on {card}" in result["log"] and "failed its self-check" not in result["log"]
    # Half precision drifts from fp32 at some point, so compare how the answers begin.
    pairs = zip(result["tokens"], reference(model, result["tokens"]), strict=True)
    assert sum(ours[:3] == theirs[:3] for ours, theirs in pairs) >= 5
