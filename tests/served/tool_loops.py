"""One turn of an agent through each API's real client. It adds the reply and results to `turns`."""

import json
from typing import NamedTuple

import anthropic
import openai


def required(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


GUEST = required(name={"type": "string", "minLength": 2, "maxLength": 9}, adult={"type": "boolean"})
SCHEMAS = {
    "book": required(
        city={"type": "string"},
        seat={"enum": ["aisle", "靠窗"], "type": "string"},
        flight={"type": "string", "pattern": r"^[A-Z]{2}\d{3,4}$"},
        ticket={"type": "string", "pattern": r"^.+\.pdf$"},
        nights={"type": "integer", "minimum": 17, "maximum": 30},
        budget={"type": "number", "minimum": 0.5, "maximum": 99.5},
        guests={"type": "array", "items": GUEST, "minItems": 1, "maxItems": 2},
        payer=GUEST,
    ),
    "clock": required(),
}


class Reply(NamedTuple):
    calls: list[tuple[str, dict]]
    text: str | None


def chat_completions(url, turns, choice, stream):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema}}
        for name, schema in SCHEMAS.items()
    ]
    named = {"type": "function", "function": {"name": choice}}
    body = {"model": "m", "messages": turns, "tools": tools}
    body["tool_choice"] = named if choice in SCHEMAS else choice
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        if stream:
            with client.chat.completions.stream(**body) as events:
                [answer] = events.get_final_completion().choices
        else:
            [answer] = client.chat.completions.create(**body).choices
    calls = answer.message.tool_calls or []
    assert answer.finish_reason == ("tool_calls" if calls and choice not in SCHEMAS else "stop")
    turns.append(answer.message.model_dump(exclude_none=True))
    turns += [{"role": "tool", "tool_call_id": call.id, "content": "Done."} for call in calls]
    parsed = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    return Reply(parsed, answer.message.content)


def responses(url, turns, choice, stream):
    tools = [{"type": "function", "name": n, "parameters": schema} for n, schema in SCHEMAS.items()]
    body = {"model": "m", "input": turns, "tools": tools}
    body["tool_choice"] = {"type": "function", "name": choice} if choice in SCHEMAS else choice
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        answer = client.responses.create(**body, stream=stream)
        answer = list(answer)[-1].response if stream else answer
    assert answer.status == "completed"
    calls = [item for item in answer.output if item.type == "function_call"]
    turns += [item.model_dump(exclude_none=True) for item in answer.output]
    turns += [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
        for call in calls
    ]
    return Reply([(call.name, json.loads(call.arguments)) for call in calls], answer.output_text)


def messages(url, turns, choice, stream):
    tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
    choices = {"auto": {"type": "auto"}, "required": {"type": "any"}}
    body = {"model": "m", "messages": turns, "tools": tools, "max_tokens": 1200}
    body["tool_choice"] = choices.get(choice, {"type": "tool", "name": choice})
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        if stream:
            with client.messages.stream(**body) as events:
                answer = events.get_final_message()
        else:
            answer = client.messages.create(**body)
    calls = [block for block in answer.content if block.type == "tool_use"]
    assert answer.stop_reason == ("tool_use" if calls else "end_turn") or choice in SCHEMAS
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Done."} for c in calls]
    turns += [
        {"role": "assistant", "content": answer.content},
        {"role": "user", "content": results},
    ]
    text = "".join(block.text for block in answer.content if block.type == "text")
    return Reply([(call.name, call.input) for call in calls], text)


APIS = [chat_completions, responses, messages]
