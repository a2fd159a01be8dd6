"""What `--emulate` makes of a launch line. tests/served/test_emulation.py runs the servers."""

import json
import os

import pytest

from ascend_serving.cli.flags import parse_line
from ascend_serving.errors import UserError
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
