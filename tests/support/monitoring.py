"""The queries of the shipped dashboard and alert rules."""

import json
import re
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"


def queries():
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    (group,) = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
    items = [*(target for panel in panels for target in panel["targets"]), *group["rules"]]
    return [item["expr"] for item in items]


def metric_names(query):
    return re.findall(r"(?:ascend_serving|vllm):\w+", query)
