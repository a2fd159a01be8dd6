"""The request log: the variable that names it, and the format of a line."""

import os
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.schema import MAX_NAME
from ascend_serving.scheduler.job import NO_TARGET

VARIABLE = "ASCEND_SERVING_REQUEST_LOG"
VERSION = 1  # a new key with a default leaves it as it is
HASH_BLOCK = 64  # the prompt tokens that one of `hash_ids` stands for

Count = Annotated[int, Field(ge=0, le=10_000_000)]
MAX_MS = 1e14
Milliseconds = Annotated[float, Field(ge=0, lt=MAX_MS)]


class Outcome(str, Enum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    REFUSED = "refused"
    FAILED = "failed"


@dataclass(frozen=True)
class Usage:
    """The tokens that are billed."""

    prompt_tokens: Count = 0
    cached_tokens: Count = 0  # among those of the prompt
    output_tokens: Count = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
        )

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.output_tokens


@dataclass(frozen=True)
class LoggedTarget:
    ttft_ms: Milliseconds | None = None
    tpot_ms: Milliseconds | None = None
    attainment: Annotated[float, Field(gt=0, le=1)] = NO_TARGET.attainment


class LogLine(BaseModel):
    """One choice of one prompt. The keys that Mooncake's traces have mean the same here."""

    log_version: int
    timestamp: Milliseconds  # its arrival, in Unix time
    id: str | None = None
    choice: int = 0
    model: str | None = None
    scheduler: str | None = None
    tenant: str | None = None
    unlisted: bool = False  # no key and no entry in `tenants` names its tenant
    session: str | None = None  # a keyed hash
    priority: int = 0
    background: bool = False
    target: LoggedTarget | None = None
    outcome: Outcome
    status: int | None = None
    refusal: str | None = None
    # None where it was refused before its prompt was read.
    input_length: Count | None = None
    cached_tokens: Count = 0
    output_length: Count = 0
    usage: Usage | None = None  # its part of the call's, so that any lines can be added up
    max_tokens: int | None = None
    ttft_ms: Milliseconds | None = None
    tpot_ms: Milliseconds | None = None
    cancelled_after_ms: Milliseconds | None = None  # from its arrival, unless its answer was whole
    waited_for: str | None = None
    hash_ids: list[int] = []

    def billed(self) -> Usage:
        """The first release wrote no `usage`, and billed by this rule."""
        if self.usage:
            return self.usage
        if self.outcome in (Outcome.REFUSED, Outcome.FAILED) or self.ttft_ms is None:
            return Usage()
        prompt = (0, 0) if self.choice else (self.input_length or 0, self.cached_tokens)
        return Usage(*prompt, self.output_length)


def printable(name: str) -> str:
    """Clients choose these names, and must not be able to spoil a line or a terminal."""
    return "".join(c if c.isprintable() else "\ufffd" for c in name[:MAX_NAME])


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
