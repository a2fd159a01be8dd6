"""Make up a text that a grammar accepts, from the rules that xgrammar prints for it.

A mask of allowed tokens is not enough: it cannot tell how to get out of `.*[.]py`, or of a tag.
"""

import ast
import json
import re
import string
from functools import lru_cache
from random import Random
from typing import Any

import xgrammar

Rules = dict[str, list[list[tuple[str, int, int]]]]  # alternatives of (symbol, least, most)
_RULE = re.compile(r"^(\S+) ::= (.*)", re.MULTILINE)
_LITERAL = r'"(?:\\.|[^"\\])*"'
_ITEM = re.compile(rf"({_LITERAL}|\[(?:\\.|[^]\\])*]|[\w.-]+|\||\(=.*)(\*|{{(\d+), (-?\d+)}})?")
_FREE_STEPS = 300  # After these, it takes the shortest way to the end.
_MOST_STEPS = 20_000  # A schema may ask for a million items, and the engine waits for this.


def example(asked: Any, random: Random) -> str:
    """For a request's `structured_outputs`. Empty if xgrammar cannot read them."""
    schema = {"type": "object"} if asked.json_object else asked.json
    sources = {
        "json_schema": json.dumps(schema) if isinstance(schema, dict) else schema,
        "regex": "|".join(map(re.escape, asked.choice)) if asked.choice else asked.regex,
        "structural_tag": asked.structural_tag,
        "ebnf": asked.grammar,
    }
    return next((derive(kind, text, random) for kind, text in sources.items() if text), "")


def derive(kind: str, source: str, random: Random) -> str:
    try:
        rules, shortest = _read(kind, source)
        text, stack = "", ["root"]
        for step in range(_MOST_STEPS):
            if not stack:
                break
            symbol, is_free = stack.pop(), step < _FREE_STEPS
            if symbol not in rules:
                text += _spell(symbol, random)
                continue
            items = random.choice(rules[symbol]) if is_free else shortest[symbol][0]
            for item, least, most in reversed(items):
                stack += [item] * min(random.randint(least, most) if is_free else least, 1000)
        return text
    except (RuntimeError, ValueError, LookupError, SyntaxError, TypeError, re.error):
        return ""


@lru_cache(256)
def _read(kind: str, source: str) -> tuple[Rules, Rules]:
    """The rules, and for each an alternative that does not lead back to it."""
    printed = str(getattr(xgrammar.Grammar, f"from_{kind}")(source))
    rules = {name: _alternatives(name, body) for name, body in _RULE.findall(printed)}
    shortest: Rules = {}
    while found := {
        name: [items]
        for name in rules.keys() - shortest.keys()
        for items in rules[name]
        if all(item in shortest or item not in rules or not least for item, least, _ in items)
    }:
        shortest |= found
    return rules, shortest


def _alternatives(name: str, body: str) -> list[list[tuple[str, int, int]]]:
    if name.startswith("basic_string_sub"):
        body = r'"filler\""'
    elif body.startswith("TagDispatch"):  # free text: an XML argument, or what lies between calls
        body = '"filler"' if name.startswith("xml_string") else '""'
    elif body.startswith("Regex("):
        return [[(body, 1, 1)]]
    alternatives: list[list[tuple[str, int, int]]] = [[]]
    for item, repeat, low, high in _ITEM.findall(body):
        if item == "|":
            alternatives.append([])
        elif not item.startswith("(=") and not (repeat == "*" and item.startswith("[ \\n")):
            least = int(low or 0) if repeat else 1
            most = min(least + 2, int(high)) if high.isdigit() else least + 2 * bool(repeat)
            alternatives[-1].append((item, least, most))
    # An exponent of three digits would be read as infinity.
    return [items for items in alternatives if ("[eE]", 1, 1) not in items] or alternatives


def _spell(symbol: str, random: Random) -> str:
    if symbol.startswith("Regex("):
        text = derive("regex", _spell(re.findall(_LITERAL, symbol)[0], random), random)
        return json.dumps(text, ensure_ascii=False)[1:-1] if "json_string=true" in symbol else text
    if symbol.startswith("["):
        return random.choice(_members(symbol))
    return ast.literal_eval(symbol.replace("\\?", "?"))  # an escape of C's that Python lacks


@lru_cache(256)
def _members(characters: str) -> list[str]:
    """Letters and digits where the class has any, since those need no escape in JSON or XML."""
    find = re.compile(characters.replace("[^]", ".")).findall
    plain = find(string.ascii_lowercase) + find(string.digits) or find(string.ascii_uppercase)
    return plain or find("".join(map(chr, [*range(32, 0xD800), 9, 10])))[:1]
