"""Read a model's small JSON files, from a folder or a hub, and never run its code."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ascend_serving.config.sources.model import json_files_from
from ascend_serving.errors import UserError
from ascend_serving.profiles.estimate.model import Model, describe
from ascend_serving.profiles.estimate.precision import (
    ASCEND_FILE,
    Precision,
    format_named,
    of_checkpoint,
)

CONFIG = "config.json"
_MODELOPT_FILE = "hf_quant_config.json"


def read_model(
    source: str, revision: str | None, quantization: str | None, kv_bytes: int | None
) -> tuple[Model, Precision]:
    """`quantization` and `kv_bytes` take the place of the checkpoint's own."""
    source = json_files_from(source, revision)
    config = _read_config(source, revision)
    try:
        model = describe(config)
        if quantization in (None, "ascend"):
            description = _read_json(ASCEND_FILE, source, revision)
            precision = of_checkpoint(config, description)
        else:
            precision = Precision(format_named(quantization), format_named(quantization))
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"The config of {source} is damaged ({error!r}). Fetch it again.") from None
    if quantization == "ascend" and not description:
        raise UserError(
            f"{source} has no {ASCEND_FILE}. Give --quantization its format, such as w8a8."
        )
    return model, replace(precision, kv_bytes=kv_bytes or precision.kv_bytes)


def _read_config(model: str, revision: str | None) -> dict[str, Any]:
    from vllm.transformers_utils.config import get_config

    if (written := _read_json(CONFIG, model, revision)) is None:
        raise UserError(f"{model} has no {CONFIG}. Give --model a model's folder or its hub name.")
    logging.disable(logging.ERROR)  # vLLM logs as an error what is none here.
    try:  # Its class fills in what the file leaves to defaults.
        return get_config(model, trust_remote_code=False, revision=revision).to_dict()
    except Exception:  # The class is the model's own code, or newer than this vLLM.
        return {"quantization_config": _read_json(_MODELOPT_FILE, model, revision)} | written
    finally:
        logging.disable(logging.NOTSET)


def _read_json(name: str, model: str, revision: str | None) -> dict[str, Any] | None:
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    try:
        if not Path(model).is_dir():
            content = get_hf_file_to_dict(name, model, revision)
        else:  # vLLM would look on the hub for a file that the folder lacks.
            path = Path(model, name)
            content = json.loads(path.read_bytes()) if path.exists() else None
    except Exception as error:  # Each hub's client has errors of its own.
        raise UserError(f"Cannot read {name} of {model}: {error}. Check --model.") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{name} of {model} holds no JSON object. Fetch it again.")
    return content
