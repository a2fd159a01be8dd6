"""API keys that name a tenant. No message here may quote a key."""

import hashlib
import os
import re
from pathlib import Path

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.schema import MAX_NAME
from ascend_serving.config.source import read_text

KEYS, KEYS_FILE = "ASCEND_SERVING_API_KEYS", "ASCEND_SERVING_API_KEYS_FILE"
_QUOTES = "\"'"
_COMMENT = re.compile(r"(?<!\S)#.*|^---\s*$")
# A YAML list, or a file that a shell also sources.
_LEAD_IN = re.compile(r"(-|export)\s+(?![\s:=])")
_KEY = re.compile(r"[!#-&(-<>-~][!#-&(-~]*")

# An unquoted name or key that matches one of these was probably meant as something else.
_DOUBTFUL_NAMES = {
    r"[-+\u2022;/$!%<>|{\[`\u201c\u2018].*|(\*|\d+[.)]|set|setx|declare|readonly|rem)\s.*": (
        "starts like a comment, a list or a command"
    ),
    rf"name|tenant|key|api[-_ ]?key|token|secret|{KEYS}": "looks like the name of a field",
    r"sk-.*": "looks like a key",
}
_DOUBTFUL_KEYS = {
    r"null|none|~|[|>][-+]?|\$\w+|\$[{(].*|<.*>": "looks like a placeholder",
    r"\[.*\]|\{.*\}|`.*`": "is in brackets",
    r".*;|[^;]*;[^:=]*[:=].*[^=]": "has a semicolon, which does not separate entries",
}


def digest(key: str) -> bytes:
    """Keys are looked up by digest, so the time that a lookup takes says nothing of them."""
    return hashlib.sha256(key.encode()).digest()


def has_tenant_keys() -> bool:
    return KEYS in os.environ or KEYS_FILE in os.environ


def keys_file() -> Path | None:
    name = os.environ.get(KEYS_FILE)
    return Path(name).expanduser() if name else None


def read_tenant_keys() -> dict[bytes, str]:
    """From each key's digest to its tenant."""
    sources = {KEYS: os.environ.get(KEYS, "")}
    if name := os.environ.get(KEYS_FILE):
        sources[name] = read_text(Path(name), f"Check {KEYS_FILE}.")
    tenants: dict[bytes, str] = {}
    for origin, text in sources.items():
        for number, line in enumerate(text.splitlines(), 1):
            where = f"{origin}, line {number}"
            for entry in filter(None, map(str.strip, _COMMENT.sub("", line).split(","))):
                tenant, key = _read_entry(entry, where)
                if tenants.setdefault(digest(key), tenant) != tenant:
                    raise LaunchError(f"{where}: two tenants share a key. Give each its own.")
    if has_tenant_keys() and not tenants:  # an unfilled secret must not leave the server open
        raise LaunchError(f"{KEYS} or {KEYS_FILE} is set, but holds no key. Add one, or unset it.")
    return tenants


def _read_entry(entry: str, where: str) -> tuple[str, str]:
    if lead_in := _LEAD_IN.match(entry):
        entry = entry[lead_in.end() :]
    typed_name, typed_key, *_ = *map(str.strip, re.split("[:=]", entry, maxsplit=1)), ""
    name, key = typed_name.strip(_QUOTES), typed_key.strip(_QUOTES)
    plain_name = name.isprintable() and not set(name) & set(_QUOTES)
    if not (plain_name and 0 < len(name) <= MAX_NAME and _KEY.fullmatch(key)):
        raise LaunchError(
            f"{where}: write each entry as TENANT: KEY, with a name of up to {MAX_NAME} characters "
            "and a key of ASCII letters, digits or signs."
        )
    for part, typed, doubts in (
        ("name", typed_name, _DOUBTFUL_NAMES),
        ("key", typed_key, _DOUBTFUL_KEYS),
    ):
        for pattern, doubt in doubts.items():
            if typed[0] not in _QUOTES and re.fullmatch(pattern, typed, re.IGNORECASE):
                raise LaunchError(
                    f"{where}: the {part} {doubt}. Write one TENANT: KEY a line, with # before a "
                    f"comment. If the {part} is right, put it in quotes."
                )
    return name, key
