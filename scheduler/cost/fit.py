"""Least squares with non-negative weights, for a handful of features."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
_RIDGE = 1e-4
# Nearer to the floor than this, one step does not show what its tokens cost.
ABOVE_THE_FLOOR = 1.15
_ROUNDS = 3


def fit(features: Array, values: Array, scales: Array, doubts: Array | float = 0) -> Array:
    """A row for each sample, whose error is measured in units of its scale.

    Each feature also has a sample of its own, at which `doubts` of it are worth nothing.
    Solve, and while a weight is negative, solve again without the worst feature.
    """
    rows = features / scales[:, None]
    products, sums = rows.T @ rows, rows.T @ (values / scales)
    products += np.diag(_RIDGE * products.diagonal() + (doubts / scales.mean()) ** 2)
    weights, active = np.zeros(len(sums)), np.flatnonzero(sums > 1e-9)
    while len(active):
        solution = np.linalg.solve(products[active][:, active], sums[active])
        if solution.min() >= 0:
            weights[active] = solution
            break
        active = np.delete(active, np.argmin(solution * sums[active]))
    return weights


def fit_with_floor(
    features: Array, values: Array, scales: Array, doubts: Array
) -> tuple[Array, float]:
    """The weights and the floor, where a value is the larger of the two.

    On an eager device the host takes a fixed time to launch a step, and the work hides under it.
    Such steps would flatten one line through all, so that tokens seemed to cost next to nothing.
    """
    above = values > ABOVE_THE_FLOOR * np.partition(values, len(values) // 10)[len(values) // 10]
    fits = []
    for _ in range(_ROUNDS):
        above |= not above.any()  # with all steps alike, work cannot be told from a floor
        weights = fit(features[above], values[above], scales[above], doubts)
        floor = values.min() if above.all() else values[~above].mean()
        line = features @ weights
        fits.append((np.sum(((np.maximum(line, floor) - values) / scales) ** 2), weights, floor))
        above = line > floor
    _, weights, floor = min(fits, key=lambda each: each[0])
    return weights, float(floor)
