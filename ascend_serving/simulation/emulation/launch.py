"""Turn a launch line for real cards into one for the emulated device."""

import argparse
import os
import re

from ascend_serving.config.launch.scheduler_choice import read_scheduler_keys
from ascend_serving.config.sources.emulation import EMULATED_HOST, PROFILE_VARIABLE
from ascend_serving.errors import UserError
from ascend_serving.profiles.profile import Profile, read_profile

HOST_TOKENS = "host_tokens"
_AUTO_TIMES = 4  # the KV cache. This machine's own memory says nothing of the server's.
_EXECUTOR = "ascend_serving.simulation.emulation.worker.EmulatedExecutor"
_STAND_IN = "ascend_serving.simulation.emulation.transfer", "EmulatedTransfer"
# These move KV from card to card, and are driven by the same `kv_transfer_params`.
_TRANSPORT = re.compile(r"Nixl\w*|Mooncake(Hybrid|Pull)?Connector(V\d)?")
_NEED_NO_DEVICE = ("ExampleConnector", "DecodeBenchConnector")


def begin(profile_name: str) -> None:
    """Call this before vLLM is imported, which is when it chooses a platform."""
    os.environ[PROFILE_VARIABLE] = read_profile(profile_name, "--emulate").model_dump_json()
    os.environ["ASCEND_SERVING_DEVICE"] = "cpu"


def emulated_profile() -> Profile:
    return Profile.model_validate_json(os.environ[PROFILE_VARIABLE])


def adapt_line(line: argparse.Namespace) -> None:
    """The profile stands for the weights and the cards, wherever the line does not say."""
    from ascend_serving.engine.compat import check

    check.require([check.Part.EMULATION])
    _refuse_what_is_not_timed(line)
    profile = emulated_profile()
    line.distributed_executor_backend = _EXECUTOR
    line.quantization = None  # only vllm-ascend knows some methods
    line.block_size = line.block_size or profile.block_size
    if line.async_scheduling is None and not profile.overlapped:
        line.async_scheduling = False
    if line.kv_transfer_config:
        _choose_connector(line.kv_transfer_config)
    stand_in_for_host(line, profile)


def host_gib_of(line: argparse.Namespace) -> float | str | None:
    """A simulation sets the line's own `host_gib`, to give vLLM's scheduler the same memory."""
    if hasattr(line, "host_gib"):
        return line.host_gib
    return read_scheduler_keys(line.additional_config or {}).cache.host_gib


def stand_in_for_host(line: argparse.Namespace, profile: Profile) -> None:
    """Select the connector that times a host tier, if the line asks for one."""
    from vllm.config import KVTransferConfig

    gib = host_gib_of(line)
    if line.kv_offloading_size:
        gib = line.kv_offloading_size / (line.tensor_parallel_size or profile.tensor_parallel_size)
    is_timed = profile.kv_kib and profile.host_us
    if line.kv_transfer_config or not gib or (gib == "auto" and not is_timed):
        return
    if not is_timed:
        raise UserError(
            f"{profile.name} does not say what host memory holds. Add kv_kib and host_us to the "
            "profile, or take out cache.host_gib and --kv-offloading-size."
        )
    tokens = (
        _AUTO_TIMES * profile.kv_tokens if gib == "auto" else float(gib) * 2**20 / profile.kv_kib
    )
    line.kv_offloading_size, line.kv_transfer_config = (
        None,
        KVTransferConfig(
            kv_connector=EMULATED_HOST,
            kv_connector_module_path="ascend_serving.simulation.emulation.offload",
            kv_role="kv_both",
            kv_connector_extra_config={HOST_TOKENS: int(tokens)},
        ),
    )


def _refuse_what_is_not_timed(line: argparse.Namespace) -> None:
    flags = {
        "--pipeline-parallel-size": line.pipeline_parallel_size > 1,
        "--decode-context-parallel-size": line.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": line.prefill_context_parallel_size > 1,
        "--enable-elastic-ep": line.enable_elastic_ep,
    }
    if given := [flag for flag, is_given in flags.items() if is_given]:
        raise UserError(f"--emulate cannot stand in for {' or '.join(given)}. Take it out.")


def _choose_connector(transfer: argparse.Namespace) -> None:
    name, module = transfer.kv_connector or "", transfer.kv_connector_module_path
    if _TRANSPORT.fullmatch(name):
        transfer.kv_connector_module_path, transfer.kv_connector = _STAND_IN
    elif name not in _NEED_NO_DEVICE and (module or "vllm").startswith("vllm"):
        raise UserError(
            f"--emulate cannot run the KV connector {name!r}. In --kv-transfer-config, name "
            f"NixlConnector, MooncakeConnectorV1, {', '.join(_NEED_NO_DEVICE)}, or one of your "
            "own with kv_connector_module_path."
        )
