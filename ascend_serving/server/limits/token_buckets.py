"""How much of its `tokens_per_minute` each tenant has used. Use drains away at that rate.

The figures are kept in SQLite, so that all of a server's API processes count together.
"""

import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from ascend_serving.engine.log import logger

MINUTE = 60.0
_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = MEMORY;
CREATE TABLE IF NOT EXISTS buckets (name TEXT PRIMARY KEY, used REAL, at REAL, empty_at REAL);
CREATE INDEX IF NOT EXISTS by_end ON buckets (empty_at);
"""


class TokenBuckets:
    def __init__(self, database: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._database = sqlite3.connect(database, isolation_level=None)
        self._database.executescript(_SCHEMA)

    @classmethod
    def of_this_server(cls, api_processes: int) -> "TokenBuckets":
        if api_processes == 1:
            return cls(":memory:")
        # vLLM gives its API processes this folder for their metrics.
        folder = Path(os.environ["PROMETHEUS_MULTIPROC_DIR"])
        return cls(str(folder / f"token-buckets-{os.getppid()}.sqlite"))

    def used(self, name: str, limit: float) -> float:
        query = "SELECT used, at FROM buckets WHERE name = ?"
        used, at = self._database.execute(query, [ascii(name)]).fetchone() or (0, 0)
        return max(0.0, used - max(0.0, self._clock() - at) * limit / MINUTE)

    def charge(self, names: list[str], limit: float, tokens: float, needs_room: float = 0) -> float:
        """Add `tokens` to each bucket, or give them back if negative, and return 0.

        If the first has less than `needs_room`, add nothing and return the seconds until it has.
        """
        try:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                if needs_room and (excess := self.used(names[0], limit) + needs_room - limit) > 0:
                    return excess * MINUTE / limit
                for name in names:
                    used, now = max(0.0, self.used(name, limit) + tokens), self._clock()
                    row = ascii(name), used, now, now + used * MINUTE / limit
                    self._database.execute("REPLACE INTO buckets VALUES (?, ?, ?, ?)", row)
                # Clients choose the unlisted names, so nothing is kept of an empty bucket.
                self._database.execute("DELETE FROM buckets WHERE empty_at <= ?", [now])
        except sqlite3.OperationalError as error:  # a full disk must not fail requests
            logger.warning_once("tokens_per_minute cannot be kept: %s.", str(error))
        return 0.0
