"""The CPU platform's prompt lookup, against the definition."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ascend_serving.engine.cpu.ngram import propose


def by_definition(tokens, shortest, longest, count):
    for size in range(longest, shortest - 1, -1):
        for start in range(len(tokens) - size):
            if tokens[start : start + size] == tokens[-size:]:
                return tokens[start + size :][:count]
    return []


def test_the_longest_suffix_wins():
    assert propose(np.array([2, 9, 1, 2, 3, 4, 5, 1, 2]), 1, 2, 2) == [3, 4]


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=20),
    st.integers(1, 3),
    st.integers(0, 3),
    st.integers(0, 4),
)
def test_any_history(tokens, shortest, spread, count):
    sizes = shortest, shortest + spread, count
    assert propose(np.array(tokens), *sizes) == by_definition(tokens, *sizes)
