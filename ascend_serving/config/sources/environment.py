"""Settings that come from environment variables."""

import os
import re

from ascend_serving.errors import UserError


def seconds_from(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    if text and not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        raise UserError(f"{variable} is {text!r}. Give a number of seconds, such as {default:g}.")
    return float(text or default)
