"""Read the value of `--additional-config`: JSON text, or `@` and a JSON or YAML file."""

import json
import re
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from ascend_serving.config.errors import LaunchError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
FORMAT_VERSION = 1
VERSION_KEY = "ascend_serving_version"

_FULL_WIDTH = "\u201c\u201d\u2018\u2019\uff02\uff0c\uff1a\uff5b\uff5d"


def read_additional_config(value: str) -> dict[str, Any]:
    value = value.strip()
    try:
        config = _read_launch_file(value[1:]) if value.startswith("@") else _parse_json(value)
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(config, dict):
        raise LaunchError(
            "--additional-config must be an object, such as "
            '{"ascend_scheduler_config": {"enabled": true}}.'
        )
    _check_size(config)
    return config


def preset_names() -> list[str]:
    files = resources.files("ascend_serving.configs").iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def _read_launch_file(name: str) -> Any:
    path = Path(name).expanduser()
    if not path.is_file() and name in preset_names():
        path = Path(str(resources.files("ascend_serving.configs") / f"{name}.yaml"))
    presets = ", ".join(preset_names())
    return read_data(path, f"After @, give a JSON or YAML file, or one of the presets {presets}.")


def read_bytes(path: Path, fix: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"Cannot read {path}: {error.strerror}. {fix}") from None
    if len(data) > MAX_BYTES:
        raise LaunchError(f"{path} is over {MAX_BYTES >> 20} MiB. {fix}")
    return data


def read_data(path: Path, fix: str) -> Any:
    """A JSON or YAML file, within the limits of size and nesting."""
    data = read_bytes(path, fix)
    try:
        is_yaml = path.suffix.lower() in (".yaml", ".yml")
        value = yaml.load(data, _UniqueKeyLoader) if is_yaml else _parse_json(data, str(path))
    except (yaml.YAMLError, TypeError) as error:
        raise LaunchError(f"{path} is not valid YAML: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    _check_size(value)
    return value


def _parse_json(source: str | bytes, origin: str = "--additional-config") -> Any:
    try:
        return json.loads(source, object_pairs_hook=_unique)
    except UnicodeDecodeError:
        raise LaunchError(f"{origin} is not Unicode text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        before = error.doc[: error.pos].rpartition("\n")[2][-40:]
        after = error.doc[error.pos :].partition("\n")[0][:30]
        raise LaunchError(
            f"{origin} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{_diagnose(error)}\n      {before}{after}\n      {' ' * len(before)}^"
        ) from None


def _diagnose(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :]
    if rest.startswith("'"):
        return "JSON needs double quotes. Put single quotes only around the whole value."
    if rest and rest[0] in _FULL_WIDTH:
        return f"{rest[0]} is full-width or typographic punctuation. Retype it in ASCII."
    if re.match(r",\s*[}\]]", error.doc[len(error.doc[: error.pos].rstrip(", \t\r\n")) :].lstrip()):
        return "remove the trailing comma."
    if re.match(r"True|False|None", rest):
        return "write true, false and null in lower case."
    if error.pos == 0:
        return "give a JSON object, or @ and the name of a file."
    return f"{error.msg.lower()}. If the shell removed the quotes, put the value in single quotes."


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A repeated key would silently replace the first."""
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise LaunchError(f"The key {key} appears twice in one object. Merge the two.")
        mapping[key] = value
    return mapping


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique((key.value, None) for key, _ in node.value)
        return super().construct_mapping(node, deep)


def _check_size(config: Any) -> None:
    """Counts values as used, since YAML aliases can make a small file a huge object."""
    pending: list[tuple[Any, int]] = [(config, 1)]
    for value, depth in pending:
        if depth > MAX_DEPTH:
            raise _too_deep()
        if len(pending) > MAX_VALUES:
            raise LaunchError(f"--additional-config has over {MAX_VALUES} values. Shorten it.")
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            pending += [(child, depth + 1) for child in children]


def _too_deep() -> LaunchError:
    return LaunchError(f"--additional-config is nested over {MAX_DEPTH} levels deep. Flatten it.")
