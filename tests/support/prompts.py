import random

NEW_TOKENS = 36
_random = random.Random(0)
_shared = [_random.randrange(20, 500) for _ in range(70)]
# Lengths about the block and chunk sizes, and two that share a prefix.
PROMPTS = [[_random.randrange(20, 500) for _ in range(n)] for n in (1, 31, 49, 130)]
PROMPTS += [[*_shared, 21], [*_shared, 22, 23]]
