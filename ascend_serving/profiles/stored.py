"""Small YAML or JSON files that a user brings, or names from among those that we ship."""

from importlib import resources
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.sources.files import read_data
from ascend_serving.errors import UserError

_MAX_BYTES = 1 << 16
Stored = TypeVar("Stored", bound=BaseModel)


def shipped(kind: str) -> dict[str, Path]:
    folder = Path(str(resources.files("ascend_serving.configs") / f"{kind}s"))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_stored(schema: type[Stored], kind: str, name: str, flag: str) -> Stored:
    ours = shipped(kind)
    try:
        path = Path(name) if Path(name).is_file() else ours.get(name.lower())
        if path is None:
            raise UserError(f"No {kind} {name}. Give a file, or one of {', '.join(ours)}.")
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is over {_MAX_BYTES >> 10} KiB. Is it really a {kind}?")
        return schema.model_validate(read_data(path, f"Check {flag}."))
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}. Check {flag}.") from None
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, e['loc'])) or 'file'}: {e['msg']}" for e in error.errors()]
        raise UserError(f"{path} is not a valid {kind}. {'; '.join(faults)}.") from None
    except LaunchError as error:
        raise UserError(" ".join(error.problems)) from None
