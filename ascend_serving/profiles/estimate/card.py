"""A card's data sheet."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from ascend_serving.profiles.stored import read_stored

FORMAT_VERSION = 2
Figure = Annotated[float, Field(ge=0.01, le=1e6)]
Microseconds = Annotated[float, Field(ge=0, le=1e6)]
Count = Annotated[int, Field(ge=1, le=8192)]
Share = Annotated[float, Field(gt=0, le=1)]


class Card(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    name: str
    memory_gib: Figure
    memory_gb_s: Figure
    # Dense, with no sparsity. A card without an 8-bit type computes such weights in bf16.
    bf16_tflops: Figure
    int8_tflops: Figure | None = None
    fp8_tflops: Figure | None = None
    # One card's bandwidth in one direction: to the rest of its node, and to other nodes.
    link_gb_s: Figure = 32
    network_gb_s: Figure = 25
    host_gb_s: Figure = 32  # from host memory; this is PCIe 4.0 x16
    full_mesh: bool = False  # Each pair of cards has its own part of `link_gb_s`, with no switch.
    cards_per_node: Count = 8
    link_latency_us: Microseconds = 10  # of one collective
    layer_us: Microseconds = 25  # one layer's small kernels, inside a graph
    eager_layer_us: Microseconds = 300  # the host's time to launch a layer outside the full graph
    eager_experts_us: Microseconds = 0  # on top, for a layer with experts
    piecewise_layer_us: Microseconds = 0  # a layer of a decode, with piecewise graphs alone
    request_us: Microseconds = 15  # the host's time for each request in a step
    # The parts of the figures above that kernels reach.
    memory_efficiency: Share = 0.8
    compute_efficiency: Share = 0.7
    attention_efficiency: Share = 0.45  # also of experts: both multiply many small matrices
    link_efficiency: Share = 0.6
    error: Share | None = None  # the median error of its estimates, if they have been measured
    tile: Count = 1
    block_size: Count = 16


def read_card(name: str) -> Card:
    """A file, or the name of a shipped card."""
    return read_stored(Card, "card", name, "--card")
