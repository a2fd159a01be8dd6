"""API keys that name a tenant. No message here may quote a key."""

import hashlib
import os
import re
from pathlib import Path

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.schema import MAX_NAME
from ascend_serving.config.sources.files import read_text

KEYS, KEYS_FILE = "ASCEND_SERVING_API_KEYS", "ASCEND_SERVING_API_KEYS_FILE"
METRICS_KEY = "ASCEND_SERVING_METRICS_KEY"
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
    r"sk(-|-[a-z]+-)?": "looks cut off",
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


def metrics_key() -> str:
    return os.environ.get(METRICS_KEY, "").strip()


def read_tenant_keys(data: bytes | None = None) -> dict[bytes, str]:
    """From each key's digest to its tenant. `data` is the file, if it has been read already."""
    path = keys_file()
    tenants, problems = _scan(read_text(path, f"Check {KEYS_FILE}.", data) if path else "")
    if has_tenant_keys() and not tenants:  # an unfilled secret must not leave the server open
        problems.append(f"{KEYS} or {KEYS_FILE} is set, but holds no key. Add one, or unset it.")
    if problems:
        raise LaunchError(problems[0])
    return tenants


def salvage_tenant_keys(data: bytes) -> dict[bytes, str]:
    """The valid entries of a file that has errors, so that a removed key is still revoked."""
    return _scan(data.decode("utf-8-sig", errors="replace"))[0]


def _scan(file_text: str) -> tuple[dict[bytes, str], list[str]]:
    tenants: dict[bytes, str] = {}
    problems = []
    for origin, text in ((KEYS, os.environ.get(KEYS, "")), (os.environ.get(KEYS_FILE), file_text)):
        for number, line in enumerate(text.splitlines(), 1):
            where = f"{origin}, line {number}"
            typed = filter(None, map(str.strip, _COMMENT.sub("", line).split(",")))
            try:
                for tenant, key in [_read_entry(entry, where) for entry in typed]:
                    if tenants.setdefault(digest(key), tenant) != tenant:
                        problems.append(f"{where}: two tenants share a key. Give each its own.")
            except LaunchError as error:
                problems += error.problems
    return tenants, problems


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
