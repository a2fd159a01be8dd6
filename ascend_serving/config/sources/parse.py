"""JSON and YAML text as plain data, read as its author meant it and within limits."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import yaml

from ascend_serving.config.errors import LaunchError

MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_DIGITS = 100

_FULL_WIDTH = "\u201c\u201d\u2018\u2019\uff02\uff0c\uff1a\uff5b\uff5d"
_TAG = "tag:yaml.org,2002:"
# These keys hold names or prose, so YAML must not read `007` or `no` there as anything else.
_TEXT_KEYS = ("tenant", "text", "file", "content", "name", "description", "source")


def parse_json(
    source: str | bytes, origin: str, checked: Callable[[str], bool] = lambda key: True
) -> Any:
    """Top-level keys that are not `checked` are read as `json.loads` reads them, with no limits."""
    try:
        value = json.loads(source)
        # Here an object is a tuple of pairs, which keeps the repeats of a key.
        pairs = json.loads(source, object_pairs_hook=tuple)
    except UnicodeDecodeError:
        raise LaunchError(f"{origin} is not Unicode text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        before = error.doc[: error.pos].rpartition("\n")[2][-40:]
        after = error.doc[error.pos :].partition("\n")[0][:30]
        raise LaunchError(
            f"{origin} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{_diagnose(error)}\n      {before}{after}\n      {' ' * len(before)}^"
        ) from None
    except ValueError:  # Python refuses to convert thousands of digits
        raise _too_long(origin) from None
    except RecursionError:
        raise _too_deep(origin) from None

    def children(item: Any) -> list[Any]:
        if isinstance(item, int) and abs(item) >= 10**MAX_DIGITS:
            raise _too_long(origin)
        if isinstance(item, tuple):
            _refuse_repeats((key for key, _ in item), origin)
            return [child for _, child in item]
        return item if isinstance(item, list) else []

    if isinstance(pairs, tuple):
        pairs = tuple(pair for pair in pairs if checked(pair[0]))
    _walk(pairs, children, origin)
    return value


def _diagnose(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :]
    if rest.startswith("'"):
        return "JSON needs double quotes. Put single quotes only around the whole value."
    if rest and rest[0] in _FULL_WIDTH:
        return f"{rest[0]} is full-width or typographic punctuation. Retype it in ASCII."
    if re.match(r",\s*[}\]]", error.doc[len(error.doc[: error.pos].rstrip(", \t\r\n")) :].lstrip()):
        return "remove the trailing comma."
    if re.match(r"True|False|None", rest):
        return "write true, false and null in lower case."
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove them, or write YAML in a file named *.yaml."
    if error.pos == 0:
        return "give a JSON object, or @ and the name of a file. YAML needs a file named *.yaml."
    return f"{error.msg.lower()}. If the shell removed the quotes, put the value in single quotes."


class _Loader(yaml.SafeLoader):
    """Without YAML 1.1's surprises: `010` is ten, `1e3` is a number, and `1:30` is text."""

    def number(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            return node.value
        if node.tag == _TAG + "float":
            return self.construct_yaml_float(node)
        digits = node.value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdecimal() else self.construct_yaml_int(node)

    def date(self, node: yaml.ScalarNode) -> str:
        """A date stays text, since vLLM hashes its settings as JSON."""
        self.construct_yaml_timestamp(node)
        return str(node.value)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            kind = node.tag.removeprefix(_TAG)
            problem = f"{str(node.value)[:40]} is no valid {kind}. Correct it, or put it in quotes."
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


_Loader.add_constructor(_TAG + "int", _Loader.number)
_Loader.add_constructor(_TAG + "float", _Loader.number)
_Loader.add_constructor(_TAG + "timestamp", _Loader.date)
_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"[-+]?[0-9]+$"), "-+0")
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "-+0123456789"
)


def parse_yaml(source: bytes, origin: str) -> Any:
    def children(node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            node.value = [
                (_as_typed(key), _as_typed(child) if _holds_text(key, child) else child)
                for key, child in node.value
            ]
            _refuse_repeats((k.value for k, _ in node.value if isinstance(k.value, str)), origin)
            return [child for _, child in node.value]
        if node.tag == _TAG + "int" and len(node.value) > MAX_DIGITS:
            raise _too_long(f"{origin}, line {node.start_mark.line + 1},")
        return node.value if isinstance(node, yaml.SequenceNode) else []

    try:
        loader = _Loader(source)
        if (root := loader.get_single_node()) is None:
            raise LaunchError(f"{origin} is empty. Check its name, and that it was saved.")
        _walk(root, children, origin)
        return loader.construct_document(root)
    except LaunchError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = str(error).replace('in "<byte string>", ', "at ")
        raise LaunchError(f"{origin} is not valid YAML: {cause}") from None
    except RecursionError:
        raise _too_deep(origin) from None


def _holds_text(key: yaml.Node, value: yaml.Node) -> bool:
    return key.value in _TEXT_KEYS and value.tag != _TAG + "null"


def _as_typed(node: yaml.Node) -> yaml.Node:
    if isinstance(node, yaml.ScalarNode) and node.tag != _TAG + "merge":
        return yaml.ScalarNode(_TAG + "str", node.value, node.start_mark)
    return node


def _walk(root: Any, children: Callable[[Any], list[Any]], origin: str) -> None:
    """Counts values as used, since YAML aliases can make a small file a huge object."""
    pending = [(root, 1)]
    for item, depth in pending:
        if depth > MAX_DEPTH:
            raise _too_deep(origin)
        if len(pending) > MAX_VALUES:
            raise LaunchError(f"{origin} has over {MAX_VALUES} values. Shorten it.")
        pending += [(child, depth + 1) for child in children(item)]


def _refuse_repeats(keys: Iterable[str], origin: str) -> None:
    """A repeated key would silently replace the first."""
    for key, count in Counter(keys).items():
        if count > 1:
            raise LaunchError(f"{origin} has the key {key} twice in one object. Merge the two.")


def _too_deep(origin: str) -> LaunchError:
    return LaunchError(f"{origin} is nested over {MAX_DEPTH} levels deep. Flatten it.")


def _too_long(origin: str) -> LaunchError:
    return LaunchError(f"{origin} has a number of over {MAX_DIGITS} digits. Shorten it.")
