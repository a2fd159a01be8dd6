"""Fit a profile to the steps of a running server."""

import math
from collections.abc import Sequence
from itertools import compress, product
from typing import Any

import numpy as np

from ascend_serving.errors import UserError
from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.cost.fit import ABOVE_THE_FLOOR, fit
from ascend_serving.scheduler.cost.model import TILE, Work

_MIN_STEPS, _MIN_ABOVE_THE_FLOOR = 50, 15
_KNEES = (0, 8, 32, 64, 96, 128, 160, 192, 256)
# A step this many times too long held a compilation or a pause, which traffic will not repeat.
_PAUSE_FACTOR = 3
_FACTS = ("kv_tokens", "block_size", "overlapped", "tensor_parallel_size", "data_parallel_size")
Steps = Sequence[tuple[Work, float]]


def fit_profile(steps: Steps, **facts: Any) -> Profile:
    """`facts` are the fields that steps cannot show, such as the name and the KV size."""
    if len(steps) < _MIN_STEPS or not any(work.prefill for work, _ in steps):
        raise UserError(
            f"The server has timed {len(steps)} steps, and a fit needs {_MIN_STEPS} with some "
            "prefill. Send it traffic first, with `ascend-serving replay`."
        )
    # Relative error finds the shape of the cost, whatever pauses there were.
    with_prefill = np.array([seconds for work, seconds in steps if work.prefill])
    # A floor can be told from the cost of tokens only with enough steps above it.
    floors = [
        floor
        for floor in (0.0, *np.percentile(with_prefill, (2, 20)).tolist())
        if not floor or (with_prefill > ABOVE_THE_FLOOR * floor).sum() >= _MIN_ABOVE_THE_FLOOR
    ]
    rough = {}
    for tile, knee, floor in product((1, TILE), _KNEES, floors):
        above = [s for s in steps if not s[0].prefill or s[1] > ABOVE_THE_FLOOR * floor]
        rough[tile, knee, floor] = _fit(steps, above, tile, knee, floor, facts, relative=True)
    tile, knee, floor = min(rough, key=lambda shape: np.abs(_errors(steps, rough[shape])).mean())
    best = rough[tile, knee, floor]
    steady = [step for step in steps if step[1] < _PAUSE_FACTOR * best.seconds(step[0])]
    # Split by predicted time: by measured time, noise would put only slow steps above the floor.
    at_floor = [
        bool(w.prefill) and best.seconds(w) <= best.prefill_floor_ms / 1e3 for w, _ in steady
    ]
    above = list(compress(steady, np.logical_not(at_floor)))
    floor = float(np.mean([seconds for _, seconds in compress(steady, at_floor)] or [floor]))
    # A queue adds up seconds, and near saturation a few percent off on busy steps is amplified.
    return _fit(steady, above, tile, knee, floor, facts, relative=False)


def _fit(
    steps: Steps, above: Steps, tile: int, knee: int, floor: float, facts: Any, relative: bool
) -> Profile:
    """Steps under `knee` tokens cost alike. Those that are not `above` cost prefill's `floor`."""
    # Drafts of one length cannot be told from a step's fixed cost, and are counted as part of it.
    drafts_vary = len({work.drafts for work, _ in steps}) > 1
    rows = []
    for work, _ in above:
        padded = max(knee, -(-work.tokens // tile) * tile)
        sizes = padded, work.decodes, work.context, work.pairs
        rows.append((1, *sizes, bool(work.prefill), work.drafts * drafts_vary))
    seconds = np.array([seconds for _, seconds in above])
    weights = fit(np.array(rows, float), seconds, seconds**relative)
    facts = {"prefill_floor_ms": round(floor * 1e3, 3), **facts}
    profile = _profile(weights.tolist(), tile, knee, facts)
    noise = np.std(_errors(steps, profile))
    return profile.model_copy(update={"noise": round(min(1.0, float(noise)), 4)})


def _errors(steps: Steps, profile: Profile) -> list[float]:
    return [math.log(seconds / profile.seconds(work)) for work, seconds in steps]


def _profile(weights: Sequence[float], tile: int, knee: int, facts: Any) -> Profile:
    base, token, decode, context, pair, prefill, draft = weights
    return Profile(
        floor_ms=max(0.001, round((base + token * knee) * 1e3, 3)),
        base_ms=round(base * 1e3, 3),
        token_us=round(token * 1e6, 3),
        decode_us=round(decode * 1e6, 3),
        prefill_ms=round(prefill * 1e3, 3),
        draft_ms=round(draft * 1e3, 3),
        context_ns=round(context * 1e9, 3),
        pair_ns=round(pair * 1e9, 3),
        tile=tile,
        **facts,
    )


def fit_server(reply: Any, name: str) -> Profile:
    """From the answer to `/v1/ascend_serving/steps`."""
    try:
        steps = [
            (Work(*(step[size] for size in Work._fields)), step["seconds"])
            for step in reply["steps"]
        ]
        facts = {fact: reply[fact] for fact in _FACTS}
    except (LookupError, TypeError):
        raise UserError("That is not an ascend-serving server. Check --url.") from None
    engine = "an emulated" if reply.get("emulated") else "a real"
    source = f"fitted to {len(steps)} steps of {engine} engine"
    return fit_profile(steps, name=name, source=source, **facts)
