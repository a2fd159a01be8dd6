"""Whether the installed vLLM has all that we use: this package's symbols, and our imports."""

import ast
import pkgutil
from collections.abc import Collection, Iterator
from enum import Enum
from importlib import import_module
from pathlib import Path

import ascend_serving
from ascend_serving.config.errors import LaunchError
from ascend_serving.engine import compat
from ascend_serving.engine.compat.symbol import Symbol
from ascend_serving.engine.compat.versions import installed, is_tested, tested_versions

_ROOT = Path(ascend_serving.__file__).parent


class Part(Enum):
    """What only some launches use: who that is, its modules here, and the code that uses them."""

    ENGINE = "A launch with our keys", (), ("engine",)
    SERVER = "A server with our keys", ("server", "recording"), ("server",)
    CPU = "The CPU platform", ("cpu",), ("engine/cpu",)
    ASCEND = "A launch with our keys on the NPU", ("ascend",), ()
    EMULATION = "--emulate", ("emulation", "simulation"), ("simulation/emulation",)
    COMMANDS = (
        "The commands of ascend-serving",
        ("commands", "simulation"),
        ("simulation", "profiles", "cli"),
    )

    def __init__(self, user: str, modules: tuple[str, ...], folders: tuple[str, ...]) -> None:
        self.user, self.modules, self.folders = user, modules, folders


def problems(parts: Collection[Part]) -> list[str]:
    found = (symbol.problem() for part in parts for symbol in symbols(part))
    return list(dict.fromkeys(filter(None, found)))


def require(parts: Collection[Part]) -> None:
    if found := problems(parts):
        # PyPI's vLLM cannot serve on the CPU by itself.
        no_platform = Part.CPU in parts and problems([Part.CPU])
        otherwise = "use an accelerator" if no_platform else "launch without our keys"
        raise LaunchError(
            f"ascend-serving cannot run on vLLM {installed()}: {'; '.join(found)}. "
            f"Install vLLM {tested_versions()}, or {otherwise}."
        )


def require_if_untested(parts: Collection[Part]) -> None:
    """For commands that should be quick, and start no engine."""
    if not is_tested():
        require(parts)


def symbols(part: Part) -> Iterator[Symbol]:
    for module in pkgutil.iter_modules(compat.__path__):
        if part in _parts_of_module(module.name):
            for value in vars(import_module(f"{compat.__name__}.{module.name}")).values():
                group = value if isinstance(value, tuple) else (value,)
                yield from (member for member in group if isinstance(member, Symbol))
            yield from _imports(Path(compat.__file__).with_name(f"{module.name}.py"))
    for folder in part.folders:
        for file in sorted((_ROOT / folder).rglob("*.py")):
            if _part_of_file(file) is part:
                yield from _imports(file)


def _parts_of_module(name: str) -> list[Part]:
    return [part for part in Part if name.startswith(part.modules)] or [Part.ENGINE]


def _part_of_file(file: Path) -> Part | None:
    if file.parent == Path(compat.__file__).parent:
        return None  # each of its modules has a part of its own
    homes = {_ROOT / folder: part for part in Part for folder in part.folders}
    return next(homes[folder] for folder in file.parents if folder in homes)


def _imports(file: Path) -> Iterator[Symbol]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "vllm":
            yield from (Symbol(f"{node.module}:{alias.name}") for alias in node.names)
