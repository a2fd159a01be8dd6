"""The request log: the variable that names it, and the format of a line."""

import os
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from ascend_serving.config.errors import LaunchError

VARIABLE = "ASCEND_SERVING_REQUEST_LOG"
VERSION = 1
HASH_BLOCK = 64  # the prompt tokens that one of `hash_ids` stands for

Count = Annotated[int, Field(ge=0, le=10_000_000)]


class Outcome(str, Enum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    REFUSED = "refused"
    FAILED = "failed"


@dataclass(frozen=True)
class Usage:
    """The tokens that are billed."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # among those of the prompt
    output_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
        )

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.output_tokens


class LogLine(BaseModel):
    """One choice of one prompt. The keys that Mooncake's traces have mean the same here."""

    log_version: int
    timestamp: Annotated[float, Field(ge=0, lt=1e14)]  # its arrival, in Unix milliseconds
    id: str | None = None
    choice: int = 0
    tenant: str | None = None
    session: str | None = None  # a keyed hash
    priority: int = 0
    background: bool = False
    outcome: Outcome
    status: int | None = None
    refusal: str | None = None
    # None where it was refused before its prompt was read.
    input_length: Count | None = None
    cached_tokens: Count = 0
    output_length: Count = 0
    usage: Usage = Usage()  # its part of the call's, so that any lines can be added up
    max_tokens: int | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    waited_for: str | None = None
    hash_ids: list[int] = []


def request_log_path() -> Path | None:
    name = os.environ.get(VARIABLE, "").strip()
    return Path(name).expanduser() if name else None


def check_request_log() -> None:
    if (path := request_log_path()) is None:
        return
    if os.path.exists(path):  # noqa: PTH110 (pathlib raises on a folder that may not be entered)
        writable = not path.is_dir() and os.access(path, os.R_OK | os.W_OK)
    else:
        writable = os.access(f"{path.parent}/", os.W_OK | os.X_OK)
    if not writable:
        raise LaunchError(
            f"{VARIABLE} is {path}, which cannot be written. Name a file in a folder that exists "
            "and that this user may write to."
        )
