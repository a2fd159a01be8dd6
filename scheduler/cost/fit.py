"""Online least squares with non-negative weights, for a handful of features."""

from collections.abc import Container, Hashable, Sequence
from operator import mul

_RIDGE = 1e-4


class Regression:
    """Samples come in groups, and each group forgets only as it gets new ones.

    So a long run of steps of one size cannot erase what is known of the other sizes.
    """

    def __init__(self, features: int, memory: float) -> None:
        self.weights = [0.0] * features
        self._keep = 1 - 1 / memory
        # For each group, the normal equations: a row's last entry is its right-hand side.
        self._equations: dict[Hashable, list[list[float]]] = {}

    def predict(self, features: Sequence[float]) -> float:
        return sum(map(mul, self.weights, features))

    def add(
        self, features: Sequence[float], value: float, scale: float, group: Hashable = None
    ) -> None:
        """The sample's error is measured in units of `scale`."""
        row = [entry / scale for entry in (*features, value)]
        old = self._equations.get(group) or [[0.0] * len(row) for _ in features]
        keep = self._keep
        self._equations[group] = [
            [keep * entry + a * b for entry, b in zip(line, row, strict=True)]
            for line, a in zip(old, row, strict=False)
        ]

    def fit(self, without: Container[int] = ()) -> None:
        """Solve, and while a weight is negative, solve again without the worst feature."""
        total = [
            [sum(entries) for entries in zip(*lines, strict=True)]
            for lines in zip(*self._equations.values(), strict=True)
        ]
        active = [i for i, line in enumerate(total) if line[-1] > 1e-9 and i not in without]
        solution = _solve(total, active)
        while solution and min(solution.values()) < 0:
            active.remove(min(active, key=lambda i: solution[i] * total[i][-1]))
            solution = _solve(total, active)
        self.weights = [solution.get(i, 0.0) for i in range(len(self.weights))]


def _solve(equations: list[list[float]], active: list[int]) -> dict[int, float]:
    # The ridge keeps the matrix positive definite, so elimination needs no pivoting.
    rows = [
        [equations[i][j] * (1 + _RIDGE * (i == j)) for j in active] + [equations[i][-1]]
        for i in active
    ]
    for k in range(len(rows)):
        pivot = rows[k] = [entry / rows[k][k] for entry in rows[k]]
        for i, row in enumerate(rows):
            if i != k:
                rows[i] = [a - row[k] * b for a, b in zip(row, pivot, strict=True)]
    return {i: row[-1] for i, row in zip(active, rows, strict=True)}
