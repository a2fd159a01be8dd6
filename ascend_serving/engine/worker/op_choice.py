"""Whether one of our ops or the vendor's layer runs, and the reason."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ascend_serving.engine.worker.vendor_ops import SWITCH, OpsMode, ops_mode
from ascend_serving.ops.device import Device
from ascend_serving.ops.race import Heat
from ascend_serving.ops.registry import BACKENDS
from ascend_serving.ops.selfcheck import Case


@dataclass(frozen=True)
class Verdict:
    ours: bool
    reason: str

    def runs_as(self, device: Device) -> str:
        return BACKENDS[device] if self.ours else "vendor"


Verdicts = dict[Case, Verdict]


def choose(exclusion: str | None, fault: str | None, race: Callable[[], Verdict]) -> Verdict:
    """`exclusion` says why the launch needs the vendor's layer, and `fault` why ours is wrong."""
    if exclusion:
        return Verdict(False, exclusion)
    if fault:
        return Verdict(False, "ours failed its self-check")
    if ops_mode() is OpsMode.ON:
        return Verdict(True, f"{SWITCH} is on")
    try:
        return race()
    except Exception as error:  # A vendor's layer can raise anything, and must not stop the server.
        return Verdict(False, f"the race failed with {type(error).__name__}: {error}")


def judge(heats: list[Heat]) -> Verdict:
    worst = max(heats, key=lambda heat: heat.ratio)
    return Verdict(
        not worst.lost, f"ours took {worst.ratio:.2f} times as long at {worst.tokens} tokens"
    )


def remembered(folder: Path, key: str, decide: Callable[[], Verdict]) -> Verdict:
    """The first verdict that was stored under `key`.

    A close race would otherwise flip between starts. Each flip costs a compilation, and changes how
    the answers round.
    """
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if stored := _read(path):
        return stored
    verdict = decide()
    with suppress(OSError):  # The folder is read-only, or another rank has stored its verdict.
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder) as draft:
            json.dump(asdict(verdict), draft)
            draft.flush()
            os.link(draft.name, path)
    return _read(path) or verdict


def _read(path: Path) -> Verdict | None:
    try:
        return Verdict(**json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        return None


def unanimous(mine: Verdicts, ranks: Iterable[Verdicts]) -> Verdicts:
    """Ours runs only where no rank objects, since copies of a layer must round alike."""
    agreed = dict(mine)
    for theirs in ranks:
        for case, verdict in theirs.items():
            if not verdict.ours and (case not in agreed or agreed[case].ours):
                agreed[case] = Verdict(False, f"on another rank, {verdict.reason}")
    return agreed


def describe(verdicts: Verdicts, device: Device) -> str:
    """A line for each op, or for each of its widths where their verdicts differ."""
    lines = []
    for case, verdict in verdicts.items():
        alike = all(verdicts[other] == verdict for other in verdicts if other.op == case.op)
        width = "" if alike else f" at width {case.width}"
        lines.append(f"  {case.op}: {verdict.runs_as(device)}{width} ({verdict.reason})")
    return "\n".join(dict.fromkeys(lines))
