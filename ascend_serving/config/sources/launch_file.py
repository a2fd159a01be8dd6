"""A value of `--additional-config` that remembers its file, so that a reload can read it again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


class FromFile(dict[str, Any]):
    """With `key`, the file is vLLM's `--config`, and the value stands under that key."""

    def __init__(self, config: Mapping[str, Any], path: Path, key: str | None = None) -> None:
        super().__init__(config)
        # Links stay unresolved, since Kubernetes changes a mounted file by swapping one.
        self.path, self.key = path.expanduser().absolute(), key
