"""Draft by prompt lookup: what followed the last few tokens before will follow them again."""

import numpy as np
from numpy.typing import NDArray


def propose(tokens: NDArray[np.int32], shortest: int, longest: int, count: int) -> list[int]:
    """Up to `count` tokens that followed the first earlier occurrence of the longest suffix."""
    ends, matched = np.arange(len(tokens) - 1), 0
    while matched < min(longest, len(tokens)):
        inside = ends[ends >= matched]
        longer = inside[tokens[inside - matched] == tokens[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    return tokens[ends[0] + 1 :][:count].tolist() if matched >= shortest else []
