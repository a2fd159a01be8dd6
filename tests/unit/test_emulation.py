"""What `--emulate` makes of a launch line and of a grammar. tests/served/ runs the servers."""

import json
import os
import re
from random import Random

import jsonschema
import pytest
from vllm.sampling_params import StructuredOutputsParams

from ascend_serving.cli.flags import parse_line
from ascend_serving.errors import UserError
from ascend_serving.simulation.emulation.grammar import example
from ascend_serving.simulation.emulation.launch import adapt_line, begin


@pytest.fixture
def adapted(qwen, monkeypatch):
    def adapt(*flags):
        line = parse_line([qwen, *flags])
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(os.environ))
            begin("8b-910b")
            adapt_line(line)
        return line

    return adapt


def connector(name):
    return "--kv-transfer-config", json.dumps({"kv_connector": name, "kv_role": "kv_consumer"})


def test_the_profile_gives_the_block_size_unless_the_line_does(adapted):
    assert (adapted().block_size, adapted("--block-size", "32").block_size) == (128, 32)


@pytest.mark.parametrize(
    "name", ["NixlConnector", "MooncakeConnectorV2", "MooncakeHybridConnector"]
)
def test_a_transport_between_cards_gets_the_stand_in(adapted, name):
    assert adapted(*connector(name)).kv_transfer_config.kv_connector == "EmulatedTransfer"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-pp", "2"), "--pipeline-parallel-size. Take it out"),
        (connector("MooncakeConnectorStoreV1"), "cannot run the KV connector"),
        (connector("MooncakeLayerwiseConnector"), "name NixlConnector"),
    ],
)
def test_what_it_cannot_time_is_refused(adapted, flags, message):
    with pytest.raises(UserError, match=message):
        adapted(*flags)


def examples(**asked):
    return {example(StructuredOutputsParams(**asked), Random(seed)) for seed in range(30)}


@pytest.mark.each_vllm
@pytest.mark.parametrize(
    "value",
    [
        {},
        {"type": "object", "additionalProperties": {"type": "boolean"}},
        {"type": "number"},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        {"type": "integer", "minimum": -2000, "maximum": -1000},
        {"type": "string", "minLength": 40, "maxLength": 41},
        {"type": "string", "pattern": r"^\S+@.*\.py$"},
        {"type": "string", "pattern": "^[一-龥]{2,4}$"},
        {"enum": ["北京", 'a"b', "|(=[", 3, None]},
        {"anyOf": [{"type": "null"}, {"type": "array", "items": {}, "minItems": 5}]},
        {"$ref": "#/$defs/tree"},
    ],
    ids=json.dumps,
)
def test_made_up_json_fits_its_schema(value):
    branches = {name: {"type": "array", "items": {"$ref": "#/$defs/tree"}} for name in "abc"}
    tree = {"type": "object", "properties": branches, "required": list(branches)}
    schema = {"type": "object", "properties": {"v": value}, "required": ["v"]}
    schema["$defs"] = {"tree": tree}
    texts = examples(json=schema)
    assert len(texts) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.each_vllm
def test_each_kind_of_grammar_gets_a_text():
    assert examples(choice=["a.b", "c d?"]) == {"a.b", "c d?"}
    assert examples(grammar='root ::= "yes" | "no"') == {"yes", "no"}
    assert all(re.fullmatch(r"\d+-x", text) for text in examples(regex=r"\d+-x"))
    assert all(isinstance(json.loads(text), dict) for text in examples(json_object=True))


def test_a_grammar_that_is_unreadable_or_endless_gets_none_or_a_part():
    assert examples(regex="(") == {""}
    assert all(len(text) <= 20_000 for text in examples(regex="((x{900}){900}){900}"))
