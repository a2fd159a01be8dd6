"""Read the value of `--additional-config`, and the small files that users bring."""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.schema import is_ours
from ascend_serving.config.sources.parse import parse_json, parse_yaml

MAX_BYTES = 1 << 20


class FromFile(dict[str, Any]):
    """A value of `--additional-config` that remembers its file, so that a reload can read it again.

    With `key`, the file is vLLM's `--config`, and the value stands under that key.
    """

    def __init__(self, config: Mapping[str, Any], path: Path, key: str | None = None) -> None:
        super().__init__(config)
        # Links stay unresolved, since Kubernetes changes a mounted file by swapping one.
        self.path, self.key = path.expanduser().absolute(), key


def read_additional_config(value: str) -> dict[str, Any]:
    """JSON text, or `@` and a file. In text, only our own keys are held to our limits."""
    value = value.strip()
    if value.startswith("@"):
        config = _read_launch_file(value[1:])
    else:
        config = parse_json(value, "--additional-config", checked=is_ours)
    if not isinstance(config, dict):
        raise LaunchError(
            "--additional-config must be an object, such as "
            '{"ascend_scheduler_config": {"enabled": true}}.'
        )
    return config


def preset_names() -> list[str]:
    files = resources.files("ascend_serving.configs").iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def _read_launch_file(name: str) -> Any:
    path = Path(name)
    if name in preset_names() and not path.is_file():
        path = Path(str(resources.files("ascend_serving.configs") / f"{name}.yaml"))
    presets = ", ".join(preset_names())
    config = read_data(path, f"After @, give a JSON or YAML file, or one of the presets {presets}.")
    return FromFile(config, path) if isinstance(config, dict) else config


def read_data(path: Path, fix: str, data: bytes | None = None) -> Any:
    """A JSON or YAML file, within the limits of size and nesting."""
    parse = parse_yaml if path.suffix.lower() in (".yaml", ".yml") else parse_json
    return parse(read_bytes(path, fix) if data is None else data, str(path))


def read_text(path: Path, fix: str, data: bytes | None = None) -> str:
    data = read_bytes(path, fix) if data is None else data
    try:
        if b"\0" not in data:  # UTF-16 without a byte-order mark is also valid UTF-8
            return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    raise LaunchError(f"{path} is not UTF-8 text. Save it as UTF-8.")


def read_bytes(path: Path, fix: str) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise LaunchError(f"Cannot read {path}: {cause}. {fix}") from None
    if len(data) > MAX_BYTES:
        raise LaunchError(f"{path} is over {MAX_BYTES >> 20} MiB. {fix}")
    return data
