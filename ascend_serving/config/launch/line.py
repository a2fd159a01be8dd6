"""The facts of a launch line that the rules need, free of vLLM's types."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ascend_serving.config.modelarts.ascend_keys import KeyPath
from ascend_serving.config.schema import Pin
from ascend_serving.ops.device import Device

DRAFT_TABLE = "num_speculative_tokens_per_batch_size"


@dataclass(frozen=True)
class Model:
    name: str
    family: str
    max_length: int
    # Where the checkpoint itself asks for a quantised KV cache, if it does.
    kv_quantised_by: str | None = None
    # Its W8A8_MIX layers pick their quantisation by the node's role in KV transfer.
    quantised_by_role: bool = False
    can_chunk: bool = True
    whole_images: bool = False  # an image or a video must be computed in one step
    hybrid: bool = False  # it has Mamba or linear-attention layers beside attention
    caches_prefixes: bool = True
    mixture_of_experts: bool = False
    # The tokens that every chat starts with if it starts with this pin. None without a tokenizer.
    render: Callable[[Pin], list[int]] | None = None


@dataclass(frozen=True)
class GraphSizes:
    """What vLLM's own flags say of the graphs for decodes, in tokens."""

    largest: int | None = None
    grid_end: int | None = None  # the sizes are the usual grid, up to this
    cap: int | None = None


@dataclass(frozen=True)
class LaunchLine:
    """None stands for a flag that was not given."""

    model: Model
    device: Device
    additional_config: Mapping[str, Any]
    default_budget: int
    default_seats: int
    budget: int | None = None
    seats: int | None = None
    decode_tokens: int = 1
    draft_table: bool = False  # it lists a length of draft for each size of batch
    prefix_caching: bool | None = None
    chunked_prefill_flag: bool | None = None
    kv_cache_dtype: str = "auto"
    scheduler_cls: str | None = None
    scheduling_policy: str = "fcfs"
    # Flags that take no effect under our scheduler, and old ones that take none at all.
    scheduler_flags: tuple[str, ...] = ()
    old_flags: Mapping[str, Any] = field(default_factory=dict)
    key_tenants: tuple[str, ...] = ()  # the tenants that have an API key
    # An offline batch is queued whole on purpose, so it gets no default queue limits.
    serves_http: bool = True

    enforce_eager: bool = False
    launch_blocking: bool = False
    graph_mode_flag: str | None = None
    graph_sizes: GraphSizes | None = None
    captures_full_batch: bool = False  # by default, even where it is off the grid of sizes
    fine_graph_sizes: bool = False  # --performance-mode interactivity
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    context_parallel: bool = False
    data_parallel: bool = False
    cards_on_host: int = 1  # of this server
    kv_connector: bool = False
    emulates_host: bool = False  # that connector is our stand-in for the host tier
    kv_role: str | None = None  # kv_producer on a prefill node, and kv_consumer on a decode node
    is_310p: bool = False
    flashcomm2: bool = False
    # Old keys that the loaded vllm-ascend would refuse to start with, so they are left out.
    rejected_keys: tuple[KeyPath, ...] = ()

    @property
    def has_unsafe_draft_table(self) -> bool:
        """State layers cannot take a step that is shorter than the tokens just accepted."""
        return self.draft_table and self.model.hybrid

    def caches_prefixes(self, resolved: bool | None) -> bool:
        return self.model.caches_prefixes if resolved is None else resolved
