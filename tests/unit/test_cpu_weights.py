"""Packing the weights of vLLM's layers for the CPU."""

import pytest
import torch
from torch import nn
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.model_executor.models.utils import StageMissingLayer

from ascend_serving.engine.cpu.weights import pack_weights


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="packing needs oneDNN")
def test_a_pooling_models_unused_head_is_left_alone():
    body, head = nn.Linear(8, 4), StageMissingLayer("output", nn.Linear(4, 16, device="meta"))
    dispatch_cpu_unquantized_gemm(head, remove_weight=False)
    body.cpu_linear = None

    pack_weights(nn.Sequential(body, head))

    x = torch.randn(3, 8)
    with torch.no_grad():
        torch.testing.assert_close(body.cpu_linear(x, None, body.bias), body(x))
    assert head.cpu_linear is nn.functional.linear
