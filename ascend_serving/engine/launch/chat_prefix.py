"""Render a pinned prompt as the server renders a chat that starts with it."""

from itertools import takewhile
from typing import Any

from ascend_serving.config.schema import Pin
from ascend_serving.engine.compat.launch import LOAD_CHAT_TEMPLATE


def chat_prefix(args: Any, model_config: Any, pin: Pin) -> list[int]:
    """Templates only render whole chats, so take what two different ones have in common."""
    from jinja2 import TemplateError
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer = cached_tokenizer_from_config(model_config)
    template, options = getattr(args, "chat_settings", (None, None))
    tools = [ChatCompletionToolsParam(**tool).model_dump() for tool in pin.tools]
    messages = [*([{"role": "system", "content": pin.text}] if pin.text else []), *pin.messages]
    role = "assistant" if messages and messages[-1].get("role") == "user" else "user"

    def render(content: str) -> list[int]:
        return tokenizer.apply_chat_template(
            [*messages, {"role": role, "content": content}],
            tools=tools or None,
            chat_template=LOAD_CHAT_TEMPLATE.get()(template),
            tokenize=True,
            return_dict=False,
            **(options or {}),
        )

    try:
        pairs = zip(render("A"), render("0"), strict=False)
    except (TemplateError, TypeError, LookupError) as error:
        raise ValueError(f"the chat template refuses it ({error}). Check its messages.") from None
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
