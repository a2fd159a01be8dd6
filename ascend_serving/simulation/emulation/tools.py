"""The emulated model's choice to call a tool. vLLM then gives the call its parser's grammar."""

import json
from functools import cache
from itertools import pairwise
from random import Random
from typing import Any

from ascend_serving.engine.compat import emulation as compat
from ascend_serving.simulation.emulation.grammar import derive

_MOST_ROUNDS = 4


@cache
def install() -> None:
    compat.TOOL_GRAMMAR.wrap(_with_grammar)


def _with_grammar(original: Any, parser: Any, request: Any) -> Any:
    """vLLM leaves `auto`, and arguments that are not `strict`, to a model's good sense."""
    choice, offered = request.tool_choice, request.tools
    if not offered or choice in (None, "none"):
        return original(parser, request)
    named = getattr(getattr(choice, "function", choice), "name", None)
    request.tools = [strict for tool in offered if (strict := _strict(tool, named))]
    if not (request.tools and compat.can_force_a_call(parser)):
        request.tool_choice = "none"
    elif choice == "auto":
        request.tool_choice = "required" if _calls_now(request) else "none"
    request = original(parser, request)
    request.tools = offered
    # Without a tag the call is bare JSON, which vLLM reads only under `required`.
    has_tag = request.structured_outputs and request.structured_outputs.structural_tag
    if choice == "auto" and (has_tag or request.tool_choice == "none"):
        request.tool_choice = choice
    return request


def _strict(tool: Any, named: str | None) -> Any:
    """None for a tool that cannot be called. The Responses API has no inner `function`."""
    function = getattr(tool, "function", tool)
    if tool.type != "function" or named not in (None, function.name):
        return None
    schema = function.parameters or {"type": "object", "properties": {}}
    if not derive("json_schema", json.dumps(schema), Random(0)):
        return None
    strict = function.model_copy(update={"strict": True, "parameters": schema})
    return strict if function is tool else tool.model_copy(update={"function": strict})


def _calls_now(request: Any) -> bool:
    """Always after a question, and half the time after a result, which a note may follow."""
    if getattr(request, "ignore_eos", False) or getattr(request, "min_tokens", 0):
        return False  # A call's grammar would end the answer too soon.
    turns = request.messages if hasattr(request, "messages") else request.input
    results = [
        isinstance(turn, dict)
        and (turn.get("role") == "tool" or turn.get("type") == "function_call_output")
        for turn in turns
    ]
    if not any(results[-2:]):
        return True
    rounds = sum(now and not before for before, now in pairwise([False, *results]))
    return rounds % _MOST_ROUNDS > 0 and Random(str(turns[-2:])).random() < 0.5
