"""What a step costs on one device with one model: stored, shipped, or fitted to real steps."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ascend_serving.errors import UserError
from ascend_serving.scheduler.cost.model import TILE, Work
from ascend_serving.scheduler.cost.regression import Regression

FORMAT_VERSION = 1
_MAX_BYTES = 1 << 16
_MIN_STEPS = 50
# A step this many times too long held a compilation or a pause, which traffic will not repeat.
_PAUSE_FACTOR = 3
Cost = Annotated[float, Field(ge=0, le=1e9)]


class Profile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    name: str
    source: str
    floor_ms: Annotated[Cost, Field(gt=0)]
    base_ms: Cost
    token_us: Cost
    context_ns: Cost
    pair_ns: Cost
    decode_us: Cost = 0  # on top of token_us: sampling, and sending the token
    prefill_ms: Cost = 0  # on top, for a step with any prefill: it leaves the decode path
    tile: Annotated[int, Field(ge=1)] = 1
    noise: Annotated[float, Field(ge=0, le=1)] = 0.03  # the standard deviation of log(time)
    kv_tokens: Annotated[int, Field(ge=1024, le=200_000_000)]
    block_size: Annotated[int, Field(ge=1, le=1024)]
    overlapped: bool = True
    tensor_parallel_size: Annotated[int, Field(ge=1, le=1024)] = 1  # the cards that it stands for

    def seconds(self, work: Work) -> float:
        padded = -(-work.tokens // self.tile) * self.tile
        return (
            max(self.floor_ms, self.base_ms + self.token_us * padded / 1e3) / 1e3
            + self.prefill_ms * bool(work.prefill) / 1e3
            + self.decode_us * work.decodes / 1e6
            + (self.context_ns * work.context + self.pair_ns * work.pairs) / 1e9
        )


def shipped_profiles() -> dict[str, Path]:
    folder = Path(str(resources.files("ascend_serving.configs") / "profiles"))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_profile(name: str) -> Profile:
    """A file, or the name of a shipped profile."""
    shipped = shipped_profiles()
    path = Path(name) if Path(name).is_file() else shipped.get(name.lower())
    if path is None:
        raise UserError(f"No profile {name}. Give a file, or one of {', '.join(shipped)}.")
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is over {_MAX_BYTES >> 10} KiB. Is it really a profile?")
        return Profile.model_validate(yaml.safe_load(path.read_bytes()))
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, e['loc'])) or 'file'}: {e['msg']}" for e in error.errors()]
        raise UserError(f"{path} is not a valid profile. {'; '.join(faults)}.") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read the profile {path}: {error}") from None


def fit_profile(steps: Sequence[tuple[Work, float]], **facts: Any) -> Profile:
    """`facts` are the fields that steps cannot show, such as the name and the KV size."""
    if len(steps) < _MIN_STEPS or not any(work.prefill for work, _ in steps):
        raise UserError(
            f"The server has timed {len(steps)} steps, and a fit needs {_MIN_STEPS} with some "
            "prefill. Send it traffic first, with `ascend-serving replay`."
        )
    # Relative error finds the shape of the cost, whatever pauses there were.
    shapes = [(tile, knee) for tile in (1, TILE) for knee in (0, 8, 32, 128, 256)]
    rough = {shape: _fit(steps, *shape, facts, relative=True) for shape in shapes}
    shape = min(shapes, key=lambda shape: rough[shape].noise)
    steady = [step for step in steps if step[1] < _PAUSE_FACTOR * rough[shape].seconds(step[0])]
    # A queue adds up seconds, and near saturation a few percent off on busy steps is amplified.
    return _fit(steady, *shape, facts, relative=False)


def _fit(
    steps: Sequence[tuple[Work, float]], tile: int, knee: int, facts: Any, relative: bool
) -> Profile:
    """Steps under `knee` tokens cost the floor."""
    regression = Regression(features=6, memory=1 << 40)
    for work, seconds in steps:
        padded = max(knee, -(-work.tokens // tile) * tile)
        features = (1, padded, work.decodes, work.context, work.pairs, bool(work.prefill))
        regression.add(features, seconds, weight=1 if relative else seconds)
    regression.fit()
    profile = _profile(regression.weights, tile, knee, facts)
    noise = np.std([np.log(seconds / profile.seconds(work)) for work, seconds in steps])
    return profile.model_copy(update={"noise": round(min(1.0, float(noise)), 4)})


def _profile(weights: Sequence[float], tile: int, knee: int, facts: Any) -> Profile:
    base, token, decode, context, pair, prefill = weights
    return Profile(
        floor_ms=max(0.001, round((base + token * knee) * 1e3, 3)),
        base_ms=round(base * 1e3, 3),
        token_us=round(token * 1e6, 3),
        decode_us=round(decode * 1e6, 3),
        prefill_ms=round(prefill * 1e3, 3),
        context_ns=round(context * 1e9, 3),
        pair_ns=round(pair * 1e9, 3),
        tile=tile,
        **facts,
    )
