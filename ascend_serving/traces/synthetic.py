"""Workloads that need no download."""

from itertools import count

import numpy as np

from ascend_serving.traces.sessions import Turn, trace_of_turns
from ascend_serving.traces.trace import Trace

_BLOCK, _SYSTEM_BLOCKS, _LONGEST = 64, 64, 30_000


def synthetic(requests: int, seed: int) -> Trace:
    """Chat-like traffic at 4 requests a second: slightly bursty, with long-tailed lengths."""
    generator = np.random.default_rng(seed)
    arrivals = np.cumsum(generator.gamma(0.7, 1 / (0.7 * 4), requests))
    prompts = np.clip(generator.lognormal(6.6, 0.95, requests), 8, 16_000)
    outputs = np.clip(generator.lognormal(5.0, 0.8, requests), 2, 2_000)
    return Trace(arrivals - arrivals[0], prompts.astype(np.int64), outputs.astype(np.int64))


def synthetic_agents(sessions: int, seed: int) -> Trace:
    """Small coding agents. They share a system prompt, and now and then start a sub-agent."""
    generator, threads = np.random.default_rng(seed), count(1)

    def draw(median: float, spread: float) -> float:
        return float(median * generator.lognormal(0, spread))

    def thread(session: int, agent: int, turns: int) -> list[Turn]:
        own, made = next(threads) * _LONGEST, list[Turn]()
        prompt, pause = _BLOCK * _SYSTEM_BLOCKS + int(draw(1500, 0.6)), 0.0
        while turns and prompt + (output := min(2000, 2 + int(draw(150, 0.8)))) <= _LONGEST:
            ids = [*range(_SYSTEM_BLOCKS), *range(own, own + prompt // _BLOCK + 1 - _SYSTEM_BLOCKS)]
            calls_tool, turns = generator.random() < 0.9, turns - 1
            made.append(Turn(session, agent, pause, prompt, output, calls_tool, ids))
            if calls_tool and not agent and generator.random() < 0.03:
                made += thread(session, len(made), 4)
            prompt += output + int(draw(400, 1.1))
            pause = draw(8, 0.7) if calls_tool else draw(90, 0.8)
        return made

    lengths = generator.integers(4, 30, sessions).tolist()
    return trace_of_turns((t for s, n in enumerate(lengths) for t in thread(s, 0, n)), _BLOCK)
