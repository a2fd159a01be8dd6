"""Refusals, in words that name the cause and the fix."""

import difflib
from collections.abc import Iterable

from ascend_serving.errors import UserError


class LaunchError(UserError):
    """A launch line that cannot be served. It carries every broken rule at once."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        return "The launch line is refused:\n" + "\n".join(f"  - {p}" for p in self.problems)


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None
