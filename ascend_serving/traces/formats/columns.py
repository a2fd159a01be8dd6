"""The columns of a trace file as values. Each column is indexed by its line numbers."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ascend_serving.config.schema import MAX_NAME
from ascend_serving.errors import counted

MAX_TOKENS = 10_000_000


class BadTrace(Exception):
    """What is wrong with a trace, without the name of its file."""


def require(valid: Any, column: "pd.Series[Any]", wanted: str) -> None:
    if not valid.all():
        line = column.index[~np.asarray(valid)][0]
        value = column[line]
        shown = "missing" if pd.isna(value) is True else repr(str(value)[:40])
        raise BadTrace(f"line {line}: the {column.name} value is {shown}. {wanted}")


def read_counts(column: "pd.Series[Any]") -> Any:
    text = column.astype(str).str.strip()
    numbers = pd.to_numeric(text.where(~text.str.contains(".", regex=False)), errors="coerce")
    if (odd := numbers.isna()).any():
        # 4,808 and 4808.0 are plain. 4.808 may be either, and is left to be refused.
        plain = text[odd].str.replace(r"[.,]0{1,2}$|[,'_\s\u00a0\u202f](?=\d{3}\b)", "", regex=True)
        clear = plain.str.fullmatch(r"\d+|\d\.\d+[eE]\+?\d+")
        numbers[odd] = pd.to_numeric(plain.where(clear), errors="coerce").round()
    wanted = f"Write a whole number of tokens up to {MAX_TOKENS}, with no dots."
    require(numbers.between(0, MAX_TOKENS), column, wanted)
    return numbers.to_numpy(np.int64)


def with_mean_answers(
    outputs: Any, known: Any, warn: Callable[[str], None], most: Any = MAX_TOKENS
) -> Any:
    """A request that got no token was demand all the same."""
    usual = round(known.mean()) if len(known) else 1
    if unanswered := (outputs == 0).sum():
        warn(
            f"{counted(unanswered, 'request')} ended before a first token, so the answer's "
            f"length is taken as the mean, {usual} tokens."
        )
    return np.where(outputs, outputs, np.minimum(usual, most)).astype(np.int64)


def read_names(column: "pd.Series[Any]") -> Any:
    text = column.fillna("").astype(str).str.replace("\u00a0", " ").str.strip()
    require(text.str.len() <= MAX_NAME, column, f"Keep it to {MAX_NAME} characters.")
    require(~text.str.contains(r"[\x00-\x1f\x7f]"), column, "Remove its control characters.")
    return np.where(text == "", None, text.to_numpy(object))  # type: ignore[call-overload]


def read_priorities(column: "pd.Series[Any]") -> Any:
    text = column.fillna("").astype(str).str.strip().str.replace("\u2212", "-")
    text = text.replace("", "0").str.replace(r"[.,]0{1,2}$", "", regex=True)
    require(text.str.fullmatch(r"[-+]?[0-9]{1,18}"), column, "Write a whole number.")
    return text.astype(np.int64).to_numpy()


def read_block_ids(cell: Any, line: Any) -> list[int]:
    if isinstance(cell, list) and all(isinstance(block, int) for block in cell):
        return cell
    if pd.isna(cell) is True:
        return []
    words = re.findall(r"""[^][(){},;|"'\s]+""", str(cell))
    if not all(re.fullmatch(r"-?[0-9]{1,30}(\.0)?", word) for word in words):
        raise BadTrace(f"line {line}: hash_ids is {str(cell)[:40]}. Write a list of whole numbers.")
    return [int(word.removesuffix(".0")) for word in words]
