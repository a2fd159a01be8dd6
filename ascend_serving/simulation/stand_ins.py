"""What takes the place of a line's draft model and KV connector in a simulation."""

import argparse
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ascend_serving.engine.compat.drafts import STEPWISE, TABLE
from ascend_serving.errors import UserError
from ascend_serving.simulation.emulation.transfer import EmulatedTransfer

PREFILL_NODE, DECODE_NODE = "kv_producer", "kv_consumer"
_MOST_DRAFTS = 64


class _Keys(BaseModel):
    """Those keys of --speculative-config that a simulation depends on."""

    model_config = ConfigDict(extra="ignore")

    method: str | None = None
    num_speculative_tokens: Annotated[int, Field(ge=1, le=_MOST_DRAFTS)]
    num_speculative_tokens_per_batch_size: list[tuple[int, int, int]] | None = None
    synthetic_acceptance_rates: list[Annotated[float, Field(ge=0, le=1)]] | None = None
    synthetic_acceptance_length: Annotated[float, Field(ge=1)] | None = None


@dataclass(frozen=True)
class AskedSpeculation:
    method: str
    num_speculative_tokens: int
    synthetic_acceptance_rates: list[float] | None
    lengths_by_batch_size: list[tuple[int, int, int]] | None

    def for_the_scheduler(self) -> dict[str, Any]:
        """n-grams need no second model, and a scheduler treats all drafts alike."""
        keys = {"method": "ngram", "num_speculative_tokens": self.num_speculative_tokens}
        table = self.lengths_by_batch_size
        if TABLE.exists and not self.method.endswith(STEPWISE):  # the real one has a single length
            table = table or [(1, 1, self.num_speculative_tokens)]
        return keys | ({"num_speculative_tokens_per_batch_size": table} if table else {})


def speculation_of(line: argparse.Namespace) -> AskedSpeculation | None:
    flags = {"method": line.spec_method, "num_speculative_tokens": line.spec_tokens}
    given = {key.replace("-", "_"): value for key, value in (line.speculative_config or {}).items()}
    if not (given := given | {key: value for key, value in flags.items() if value}):
        return None
    try:
        keys = _Keys(**given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"--speculative-config, {first['loc'][0]}: {first['msg']}. A simulation needs a line "
            'such as \'{"method": "mtp", "num_speculative_tokens": 3}\'.'
        ) from None
    length, rates = keys.num_speculative_tokens, keys.synthetic_acceptance_rates
    if mean := keys.synthetic_acceptance_length:  # as vLLM spreads it: the first are always right
        rates = [min(1.0, max(0.0, mean - 1 - position)) for position in range(length)]
    table = keys.num_speculative_tokens_per_batch_size
    if table and not TABLE.exists:
        raise UserError(
            "num_speculative_tokens_per_batch_size needs vLLM 0.30 or later. Take it out."
        )
    return AskedSpeculation(keys.method or "draft_model", length, rates, table)


def stand_in_transfer(transfer: Any) -> Any:
    if transfer.kv_role not in (PREFILL_NODE, DECODE_NODE):
        raise UserError(
            f'A profile times one side of a pair. In --kv-transfer-config, set "kv_role" to '
            f'"{PREFILL_NODE}" for the prefill node or "{DECODE_NODE}" for the decode node.'
        )
    module, name = EmulatedTransfer.__module__, EmulatedTransfer.__name__
    return replace(transfer, kv_connector_module_path=module, kv_connector=name)


def is_stand_in(transfer: Any) -> bool:
    return transfer.kv_connector == EmulatedTransfer.__name__
