"""Reread a file on SIGHUP and when it changes, but only once it is whole."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.sources.files import read_bytes
from ascend_serving.engine.log import logger

POLL_SECONDS = 1.0
# Then a file that is not whole counts as bad, so that a stuck writer cannot keep a key alive.
PATIENCE_SECONDS = 10.0


class Look(NamedTuple):
    data: bytes | None  # None if there is no such file
    modified: int = 0
    fault: str | None = None


class Watched:
    def __init__(
        self,
        path: Path,
        load: Callable[[bytes], Awaitable[list[str]]],
        salvage: Callable[[bytes], list[str]] = lambda _: [],
    ) -> None:
        """`load` applies a good file, and `salvage` a bad one. Each says what it has changed."""
        self.path, self._load, self._salvage = path, load, salvage
        self.asked = asyncio.Event()
        self.is_bad = False
        self._last_good = b""

    async def watch(self, report: Callable[[], None]) -> None:
        taken = await asyncio.to_thread(_look_at, self.path)
        self._last_good = taken.data or b""
        # It may have changed while the model loaded.
        if await self._take(taken := await self._when_whole(taken), only_news=True):
            report()
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.asked.wait(), POLL_SECONDS)
            is_asked = self.asked.is_set()
            self.asked.clear()
            if (look := await asyncio.to_thread(_look_at, self.path)) != taken:
                look = await self._when_whole(look)
            if is_asked or look != taken:
                await self._take(taken := look)
                report()

    async def _when_whole(self, look: Look) -> Look:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            await asyncio.sleep(POLL_SECONDS)
            has_writer = await asyncio.to_thread(_has_writer, self.path)
            before, look = look, await asyncio.to_thread(_look_at, self.path)
            if has_writer or look != before:
                fault = "It is still being written."
            elif look.data and _stops_within_a_line(look.data, self._last_good):
                fault = "It seems cut off. If it is whole, end its last line with a line break."
            else:
                return look
            if time.monotonic() > deadline:
                return look._replace(fault=fault)

    async def _take(self, look: Look, only_news: bool = False) -> bool:
        try:
            if look.fault or look.data is None:
                raise LaunchError(str(look.fault))
            changes = await self._load(look.data)
        except Exception as error:
            self.is_bad = True
            problems = error.problems if isinstance(error, LaunchError) else []
            logger.error(
                "Did not reload %s, so the old settings stay in force: %s",
                self.path,
                " ".join(problems) or error,
                exc_info=not problems,
            )
            if look.data is not None and (changes := self._salvage(look.data)):
                logger.warning("Even so, by %s: %s.", self.path, "; ".join(changes))
            return True
        self.is_bad, self._last_good = False, look.data
        if changes or not only_news:
            logger.info("Reloaded %s: %s.", self.path, "; ".join(changes) or "nothing changes")
        return bool(changes)


def _look_at(path: Path) -> Look:
    try:
        return Look(read_bytes(path, "Put it back."), path.stat().st_mtime_ns)
    except (LaunchError, OSError) as error:
        is_gone = isinstance(error.__context__ or error, FileNotFoundError)
        return Look(None if is_gone else b"", fault=str(error))


def _stops_within_a_line(data: bytes, whole: bytes) -> bool:
    rest = whole.removeprefix(data)
    return rest != whole and not data.endswith(b"\n") and bool(rest.partition(b"\n")[0].strip())


def _has_writer(path: Path) -> bool:
    """Among the processes that we may see."""
    target = str(path.resolve())
    return any(
        file.path == target and getattr(file, "mode", "r") != "r"  # only Linux tells the mode
        for process in psutil.process_iter(["open_files"])
        for file in process.info["open_files"] or ()
    )
