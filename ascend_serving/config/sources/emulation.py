"""Whether this process belongs to a server that was started with `--emulate`."""

import json
import os

EMULATED_HOST = "EmulatedOffload"  # the connector that stands in for a host tier
# Holds the profile as JSON. vLLM's processes inherit it, and choose their platform by it.
PROFILE_VARIABLE = "_ASCEND_SERVING_EMULATED_PROFILE"
PLATFORM = "ascend_serving.simulation.emulation.platform.EmulatedPlatform"


def emulated_device() -> str | None:
    """The profile's name, or None on a real device."""
    profile = os.environ.get(PROFILE_VARIABLE)
    return (json.loads(profile)["name"] or "unnamed") if profile else None
