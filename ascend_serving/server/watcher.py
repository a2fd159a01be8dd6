"""Reread files on SIGHUP and when they change. A bad file leaves the old settings in force."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm.logger import init_logger

from ascend_serving.config.errors import LaunchError

logger = init_logger("vllm.ascend_serving")
POLL_SECONDS = 1.0


@dataclass
class Watched:
    path: Path
    # Reads the file and applies it. Returns whether that changed anything.
    load: Callable[[], Awaitable[bool]]
    is_bad: bool = False
    asked: asyncio.Event = field(default_factory=asyncio.Event)


class Watcher:
    def __init__(self, files: Sequence[Watched], report: Callable[[bool], None]) -> None:
        """After each reload, `report` hears whether all of the files are good."""
        self._files = [file for file in files if file.path.is_file()]  # a pipe is read only once
        self._report = report
        # A task for each, so that a stuck engine cannot keep a key from being revoked.
        self._tasks = [asyncio.create_task(self._watch(file)) for file in self._files]
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_signal)

    def _on_signal(self) -> None:
        if not self._files:
            logger.warning("SIGHUP: the server has no launch file or keys file to reload.")
        for file in self._files:
            file.asked.set()

    async def _watch(self, file: Watched) -> None:
        loaded = seen = await asyncio.to_thread(_version_of, file.path)
        await self._reload(file, only_if_changed=True)  # it may have, while the model loaded
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(file.asked.wait(), POLL_SECONDS)
            before, seen = seen, await asyncio.to_thread(_version_of, file.path)
            # A file that has changed since the last look may be half written.
            if file.asked.is_set() or loaded != seen == before:
                file.asked.clear()
                loaded = seen
                await self._reload(file)

    async def _reload(self, file: Watched, only_if_changed: bool = False) -> None:
        try:
            changed = await file.load()
        except Exception as error:
            file.is_bad = True
            problems = error.problems if isinstance(error, LaunchError) else []
            logger.error(
                "Did not reload %s, so the old settings stay in force: %s",
                file.path,
                " ".join(problems) or error,
                exc_info=not problems,
            )
        else:
            if only_if_changed and not changed:
                return
            file.is_bad = False
            logger.info("Reloaded %s%s.", file.path, "" if changed else ": nothing changes")
        self._report(not any(each.is_bad for each in self._files))


def _version_of(path: Path) -> tuple[int, ...] | None:
    """Through any links, which Kubernetes swaps to change a mounted file."""
    try:
        facts = path.stat()
    except OSError:
        return None
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
