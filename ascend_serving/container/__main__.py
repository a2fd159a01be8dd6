"""Serve the mounted model, configured by environment variables or `serve` flags."""

import os
import sys

from ascend_serving.config.sources.environment import seconds_from
from ascend_serving.container.command import serve_line
from ascend_serving.container.supervisor import supervise
from ascend_serving.errors import UserError

_DEFAULTS = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "200",
    # Being set, it also turns on our /health where the line has none of our keys.
    "NPU_STATUS_FILE_PATH": "/opt/cloud/node/npu_status.yaml",
}
# ModelArts goes on routing to a container for this long after SIGTERM.
_LINGER_SECONDS = 60


def main() -> int:
    try:
        line = serve_line(sys.argv[1:], os.environ)
        linger = seconds_from("LINGER_SECONDS", _LINGER_SECONDS)
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    os.environ.update(_DEFAULTS | dict(os.environ))
    return supervise(
        [sys.executable, "-m", "ascend_serving", "serve", *line.words], linger, line.drain
    )


if __name__ == "__main__":
    sys.exit(main())
