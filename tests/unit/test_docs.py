"""The manual's launch lines, links and tables stay true."""

import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace
from typing import get_args, get_origin

import pytest
import yaml

from ascend_serving.cli.check import check_line
from ascend_serving.cli.status import MEANINGS
from ascend_serving.config.modelarts.retired import IN_SCHEDULER
from ascend_serving.config.schema import SchedulerKeys
from ascend_serving.config.sources.files import preset_names
from ascend_serving.container.command import VARIABLES, serve_line
from ascend_serving.ops.device import Device
from ascend_serving.server.accounting.metrics import PREFIX, EngineMetrics

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks(language):
    return [
        b for text in PAGES.values() for b in re.findall(f"```{language}\n(.*?)```", text, re.S)
    ]


def launch_lines():
    for block in blocks("bash"):
        for command in re.split(r"\n(?=\S)", block.replace("\\\n", "")):
            # These need their page's launch file. The walk-through's test and tests/npu run them.
            if re.match("ascend-serving (serve|check) (?!.*@serving.yaml)", command, re.S):
                words = shlex.split(command.replace("--device npu", ""), comments=True)
                yield words[3:]
    for block in blocks("yaml"):
        yield ["--additional-config", json.dumps(yaml.safe_load(block))]


@pytest.mark.parametrize("flags", list(launch_lines()))
def test_launch_lines_start_our_scheduler(qwen, flags):
    result = check_line([qwen, *flags], Device.NPU)
    assert (result["errors"], result["scheduler"]) == ([], "ascend")


def test_the_manifests_variables_start_our_scheduler(qwen, tmp_path):
    settings, deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    for name, text in settings["data"].items():
        (tmp_path / name).write_text(text)
    (folder,) = (m["mountPath"] for m in container["volumeMounts"] if m["name"] == "settings")
    variables = {v["name"]: v["value"].replace(folder, str(tmp_path)) for v in container["env"]}
    line = serve_line([qwen], variables)
    assert check_line(line.words, Device.NPU)["ttft_ms"] == 2000


def fields(model, prefix=""):
    for name, field in model.model_fields.items():
        options = (field.annotation, *get_args(field.annotation))
        section = next((option for option in options if hasattr(option, "model_fields")), None)
        if section and get_origin(field.annotation) is not list and "NAME" not in prefix:
            yield from fields(section, prefix + name + (".NAME." if name == "tenants" else "."))
        else:
            yield prefix + name, field.default


def test_the_key_reference_has_every_key_and_its_default():
    table = PAGES[ROOT / "docs/reference.md"].split("\n## ")[1]
    rows = [line.split("|")[1:3] for line in table.splitlines() if line.startswith("| `")]
    documented = {
        key: default.strip() for keys, default in rows for key in re.findall("`(.+?)`", keys)
    }
    defaults = dict(fields(SchedulerKeys))
    assert set(documented) - set(IN_SCHEDULER) == set(defaults)
    for key, default in defaults.items():
        if isinstance(default, str | int | float):
            assert documented[key] == f"`{getattr(default, 'value', default)}`".lower(), key


def test_every_preset_reason_series_and_variable_is_documented():
    series = [
        metric.name.removeprefix(PREFIX) + "_total" * (metric.type == "counter")
        for metric in EngineMetrics(SimpleNamespace(scheduler_config=None)).collect()
    ]
    names = [*(f"@{name}" for name in preset_names()), *MEANINGS, *series, *VARIABLES]
    assert [name for name in names if f"`{name}`" not in "".join(PAGES.values())] == []


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
