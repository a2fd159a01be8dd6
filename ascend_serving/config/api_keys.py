"""API keys that name a tenant. No message here may quote a key."""

import hashlib
import os
import re
from pathlib import Path

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.source import read_bytes

KEYS, KEYS_FILE = "ASCEND_SERVING_API_KEYS", "ASCEND_SERVING_API_KEYS_FILE"
_ENTRY = re.compile(r"""["']?([^:="']{1,256}?)["']?\s*[:=]\s*["']?([!#-&(-~]+)["']?""")


def digest(key: str) -> bytes:
    """Keys are looked up by digest, so the time that a lookup takes says nothing of them."""
    return hashlib.sha256(key.encode()).digest()


def has_tenant_keys() -> bool:
    return KEYS in os.environ or KEYS_FILE in os.environ


def read_tenant_keys() -> dict[bytes, str]:
    """From each key's digest to its tenant."""
    sources = {KEYS: os.environ.get(KEYS, "")}
    if name := os.environ.get(KEYS_FILE):
        try:
            sources[name] = read_bytes(Path(name), f"Check {KEYS_FILE}.").decode("utf-8-sig")
        except UnicodeDecodeError:
            raise LaunchError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    tenants: dict[bytes, str] = {}
    for origin, text in sources.items():
        for number, line in enumerate(text.splitlines(), 1):
            for entry in filter(None, map(str.strip, re.sub(r"(^|\s)#.*", "", line).split(","))):
                if not (pair := _ENTRY.fullmatch(entry)):
                    raise LaunchError(
                        f"{origin}, line {number}: write each entry as TENANT: KEY, with a key of "
                        "ASCII letters, digits or signs."
                    )
                if tenants.setdefault(digest(pair[2]), pair[1]) != pair[1]:
                    raise LaunchError(f"{origin}, line {number}: two tenants share a key.")
    if has_tenant_keys() and not tenants:  # an unfilled secret must not leave the server open
        raise LaunchError(f"{KEYS} or {KEYS_FILE} is set, but holds no key. Add one, or unset it.")
    return tenants
