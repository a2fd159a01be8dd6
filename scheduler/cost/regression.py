"""Online least squares with non-negative weights, for a handful of features."""

from collections.abc import Sequence
from operator import mul

_RIDGE = 1e-4


class Regression:
    """Minimises relative error, so a sample that a pause made far too long counts for little."""

    def __init__(self, features: int, memory: int) -> None:
        self.weights = [0.0] * features
        self._keep = 1 - 1 / memory
        self._gram = [[0.0] * features for _ in range(features)]
        self._moments = [0.0] * features

    def predict(self, features: Sequence[float]) -> float:
        return sum(map(mul, self.weights, features))

    def add(self, features: Sequence[float], value: float, weight: float = 1.0) -> None:
        """`weight` multiplies the sample's relative error."""
        keep = self._keep
        row = [weight * feature / value for feature in features]
        self._gram = [
            [keep * old + a * b for old, b in zip(line, row, strict=True)]
            for line, a in zip(self._gram, row, strict=True)
        ]
        self._moments = [keep * old + weight * a for old, a in zip(self._moments, row, strict=True)]

    def rescale(self, factor: float) -> None:
        """As if every value so far had been `factor` times as large."""
        self._gram = [[entry / factor**2 for entry in line] for line in self._gram]
        self._moments = [moment / factor for moment in self._moments]

    def fit(self) -> None:
        """Solve, and while a weight is negative, solve again without the worst feature."""
        active = [i for i, moment in enumerate(self._moments) if moment > 1e-9]
        solution = self._solve(active)
        while solution and min(solution.values()) < 0:
            active.remove(min(active, key=lambda i: solution[i] * self._moments[i]))
            solution = self._solve(active)
        self.weights = [solution.get(i, 0.0) for i in range(len(self.weights))]

    def _solve(self, active: list[int]) -> dict[int, float]:
        # The ridge keeps the matrix positive definite, so elimination needs no pivoting.
        rows = [
            [self._gram[i][j] * (1 + _RIDGE * (i == j)) for j in active] + [self._moments[i]]
            for i in active
        ]
        for k in range(len(rows)):
            pivot = rows[k] = [entry / rows[k][k] for entry in rows[k]]
            for i, row in enumerate(rows):
                if i != k:
                    rows[i] = [a - row[k] * b for a, b in zip(row, pivot, strict=True)]
        return {i: row[-1] for i, row in zip(active, rows, strict=True)}
