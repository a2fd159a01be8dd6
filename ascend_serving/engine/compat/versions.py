"""Which vLLM is installed, and which are tested. vllm-ascend has the number of its vLLM."""

import functools
from importlib.metadata import version

from packaging.version import Version

TESTED = ("0.23", "0.30", "0.35", "0.36")


@functools.cache
def installed() -> str:
    return version("vllm")


def _release(text: str) -> tuple[int, ...]:
    """A release candidate, a patch or a local build counts as its release."""
    return Version(text).release[:2]


def is_before(release: str) -> bool:
    return _release(installed()) < _release(release)


def is_tested() -> bool:
    return _release(installed()) in map(_release, TESTED)


def tested_versions(conjunction: str = "or") -> str:
    return f"{', '.join(TESTED[:-1])} {conjunction} {TESTED[-1]}"


def untested_warning() -> str | None:
    if is_tested():
        return None
    return (
        f"ascend-serving is untested with vLLM {installed()}. It is tested with "
        f"{tested_versions('and')}."
    )
