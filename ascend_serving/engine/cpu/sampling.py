"""What both model runners' samplers share.

A seeded request's noise depends only on its seed and on the token's position. A CPU generator
cannot be wound back, and this way none has to be: a sample that is thrown away changes nothing.
"""

import zlib

import torch

# Scoring a prompt token takes about 16 bytes for each word of the vocabulary.
SCORED_AT_ONCE = 128


def generator_at(seed: int, position: int) -> torch.Generator:
    # The hash keeps apart the samples of `n`, whose seeds are consecutive.
    return torch.Generator().manual_seed(zlib.crc32(str(seed).encode()) + position)
