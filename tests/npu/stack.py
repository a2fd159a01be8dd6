from importlib.metadata import version

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm_ascend.ascend_config import clear_ascend_config

from ascend_serving.cli.flags import parse_line

IS_0_23 = version("vllm-ascend").startswith("0.23.")


def configure(model, flags):
    """The engine's config, as the real platform leaves it."""
    clear_ascend_config()
    args = AsyncEngineArgs.from_cli_args(parse_line([model, *flags]))
    args.from_command_line = False
    return args.create_engine_config(UsageContext.OPENAI_API_SERVER)
