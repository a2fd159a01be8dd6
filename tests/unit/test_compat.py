"""The list of what we touch in vLLM, and what a launch does when vLLM differs from it."""

import ast
import subprocess
import sys
import types
from pathlib import Path
from unittest.mock import Mock

import pytest

import ascend_serving
from ascend_serving.config.errors import LaunchError
from ascend_serving.engine.compat import check, commands, emulation, launch, versions
from ascend_serving.engine.compat.symbol import Symbol
from ascend_serving.engine.diagnosis import examine_vllm
from ascend_serving.ops.device import Device

pytestmark = pytest.mark.each_vllm

SOURCE = """
class Engine:
    def __init__(self):
        self.queue = []

    def step(self, request, now, urgent=False):
        return request, now, urgent

    @classmethod
    def build(cls, size):
        return cls, size
"""


@pytest.fixture
def engine(monkeypatch):
    module = types.ModuleType("upstream")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, "upstream", module)
    return module.Engine


@pytest.mark.parametrize(
    ("spelling", "problem"),
    [
        ("Engine.step(self, request, now)", None),
        ("Engine.step(self, request, ...)", None),
        ("Engine.step(self, request, now, urgent=)", None),
        ("Engine.build(cls, size)", None),
        ("Engine.queue", None),
        ("Engine.step(self, request)", "no longer takes"),
        ("Engine.step(self, now, request)", "no longer takes"),
        ("Engine.step(self, request, late=, ...)", "no longer takes"),
        ("Engine.queue(self)", "no longer takes"),
        ("Engine.pool", "upstream.Engine.pool is missing"),
        ("Motor.step", "is missing"),
    ],
)
def test_a_symbol_checks_its_name_and_signature(engine, spelling, problem):
    found = Symbol(f"upstream:{spelling}").problem()
    assert problem in found if problem else found is None


@pytest.fixture
def pretend(monkeypatch):
    def install(release):
        monkeypatch.setattr(versions, "version", lambda _: release)
        versions.installed.cache_clear()

    yield install
    versions.installed.cache_clear()


@pytest.mark.parametrize(
    ("release", "span", "required"),
    [
        ("0.23.0", {"since": "0.30"}, False),
        ("0.30.0rc2", {"since": "0.30"}, True),
        ("0.100.0", {"since": "0.30"}, True),
        ("0.30.1", {"before": "0.35"}, True),
        ("0.35.0+empty", {"before": "0.35"}, False),
        ("0.35.0", {"since": "0.30", "before": "0.36"}, True),
        ("0.36.0", {"with_package": "pytest"}, True),
        ("0.36.0", {"with_package": "not_installed"}, False),
    ],
)
def test_a_name_may_be_absent_only_outside_its_versions(engine, pretend, release, span, required):
    pretend(release)
    assert bool(Symbol("upstream:Engine.pool", **span).problem()) == required
    has_changed = Symbol("upstream:Engine.step(self)", **span).problem()
    assert has_changed or release == "0.23.0", "only an older vLLM may take another call"


@pytest.mark.parametrize(
    ("release", "problem"),
    [("0.23.0", None), (versions.TESTED[-1], "upstream.Engine.pool is missing"), ("9.0", "pool")],
)
def test_an_old_spelling_is_no_fallback_for_a_new_vllm(engine, pretend, release, problem):
    pretend(release)
    found = Symbol("upstream:Engine.pool", "upstream:Engine.queue").problem()
    assert problem in found if problem else found is None


def test_the_first_spelling_that_fits_is_wrapped(engine, pretend):
    pretend("0.23.0")
    step = Symbol("gone:Engine.step", "upstream:Engine.step(self, request, ...)")
    step.wrap(
        lambda original, self, request, *args, **more: original(self, -request, *args, **more)
    )
    Symbol("upstream:Engine.build").wrap(lambda original, cls, size: original(cls, size + 1))
    assert engine().step(1, 2, urgent=True) == (-1, 2, True)
    assert engine.build(1) == (engine, 2)


@pytest.mark.parametrize("part", set(check.Part) - {check.Part.ASCEND})
def test_the_installed_vllm_has_all_that_we_use(part):
    assert list(check.symbols(part)) and check.problems([part]) == []


def test_the_tested_versions_are_those_that_ci_runs():
    locks = (Path(__file__).parents[2] / "scripts/locks").iterdir()
    assert {lock.stem.removeprefix("vllm-") for lock in locks} == set(versions.TESTED)


def test_doctor_names_what_changed_and_whom_it_stops(monkeypatch):
    monkeypatch.setattr(emulation, "GONE", Symbol("vllm.config:Gone"), raising=False)
    result, (problem,) = examine_vllm(Device.CPU)
    assert not result["passed"] and result["changed"]["engine"] == []
    assert problem.startswith("--emulate cannot run on this vLLM: vllm.config.Gone is missing.")


def test_commands_refuse_an_untested_vllm_that_lacks_a_name(qwen, monkeypatch):
    from ascend_serving.cli.check import check_line
    from ascend_serving.cli.flags import parse_simulated_line

    monkeypatch.setattr(versions, "TESTED", ("0.1", "0.2"))
    for module in (commands, launch):
        monkeypatch.setattr(module, "GONE", (Symbol("vllm:Gone", since="0.2"),), raising=False)
    (error,) = check_line([qwen], Device.CPU)["errors"]
    assert "vllm.Gone is missing" in error
    with pytest.raises(LaunchError, match=r"vllm\.Gone is missing"):
        parse_simulated_line([])


@pytest.mark.parametrize("keys", [{}, {"ascend_scheduler_config": {"enabled": True}}])
def test_start_up_says_when_vllm_is_untested(qwen, monkeypatch, keys):
    from vllm.engine.arg_utils import EngineArgs

    from ascend_serving.engine.launch import hooks

    def warnings():
        monkeypatch.setattr(hooks, "logger", Mock())
        EngineArgs(qwen, skip_tokenizer_init=True, additional_config=keys).create_engine_config()
        return [call.args[1] for call in hooks.logger.warning_once.mock_calls]

    assert warnings() == []
    monkeypatch.setattr(versions, "TESTED", ("0.1", "0.2"))
    (warning,) = warnings()
    assert f"untested with vLLM {versions.installed()}. It is tested with 0.1 and 0.2" in warning


@pytest.mark.slow
def test_a_changed_vllm_refuses_only_our_keys_and_names_the_changes(qwen):
    program = f"""
import vllm.utils
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.input_processor import InputProcessor
from ascend_serving.engine.compat import versions

versions.TESTED = ("0.1", "99.0")
del Scheduler._mamba_block_aligned_split, vllm.utils.length_from_prompt_token_ids_or_embeds
InputProcessor._validate_params = lambda self, request, params: None
for keys in ({{}}, {{"ascend_scheduler_config": {{"enabled": True}}}}):
    EngineArgs({qwen!r}, skip_tokenizer_init=True, additional_config=keys).create_engine_config()
    print("it starts")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.count("it starts") == 1, done.stderr
    assert (done.stdout + done.stderr).count("ascend-serving is untested with vLLM") == 1
    refusal = done.stderr.splitlines()[-1]
    assert "Scheduler._mamba_block_aligned_split is missing" in refusal
    assert "length_from_prompt_token_ids_or_embeds is missing" in refusal
    assert "_validate_params no longer takes (self, params, ...)" in refusal


# Underscored, yet part of the standard library's documented surface.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_exit"}


def reaches_into_others(source):
    """The lines that patch something, or use a private name of an object that is not ours."""
    nodes = list(ast.walk(ast.parse(source)))
    ours = DOCUMENTED | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-1] != "_":
            if ast.unparse(node.value) not in ("self", "cls") and node.attr not in ours:
                yield node.lineno
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "Symbol"):
            yield node.lineno


def test_patches_and_private_names_stay_in_compat():
    assert len(list(reaches_into_others("engine._queue\nsetattr(a, 'b', 1)\nself._own"))) == 2
    root = Path(ascend_serving.__file__).parent
    found = [
        f"{file.relative_to(root)}:{line}"
        for file in root.rglob("*.py")
        if file.parent.name != "compat"
        for line in reaches_into_others(file.read_bytes())
    ]
    assert found == []
