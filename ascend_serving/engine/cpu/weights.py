"""Store a loaded model's linear layers in the layout that the CPU multiplies fastest."""

from typing import Any

from ascend_serving.ops.linear import packed_linear


def pack_weights(model: Any) -> None:
    for layer in model.modules():
        # A layer that never runs, such as a pooling model's `lm_head`, has a shape but no data.
        if hasattr(layer, "cpu_linear") and not layer.weight.is_meta:
            _pack(layer)


def _pack(layer: Any) -> None:
    linear = packed_linear(layer.weight.data)
    layer.cpu_linear = lambda x, weight, bias: linear(x, bias)
