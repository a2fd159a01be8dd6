"""Models on ModelScope, with a stand-in for its client."""

import sys
from types import SimpleNamespace

import pytest

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.sources import model as model_source
from ascend_serving.config.sources.model import MODELSCOPE, json_files_from, prepare_modelscope


@pytest.fixture
def downloads(monkeypatch):
    calls = []

    def snapshot_download(model, **options):
        calls.append(options)
        if model != "org/model":
            raise LookupError("not found.\nRequest 17")
        return "/cache/org/model"

    client = SimpleNamespace(snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", client)
    monkeypatch.setenv(MODELSCOPE, "1")
    return calls


@pytest.mark.parametrize(
    ("offline", "words"), [(False, "not found. Check the name"), (True, "cache has no copy")]
)
def test_only_json_files_are_fetched_and_none_for_a_folder(
    offline, words, downloads, monkeypatch, tmp_path
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    assert json_files_from(str(tmp_path), None) == str(tmp_path)
    assert json_files_from("org/model", "v1") == "/cache/org/model"
    assert downloads == [
        {"revision": "v1", "allow_file_pattern": ["*.json"], "local_files_only": offline}
    ]
    with pytest.raises(LaunchError, match=words):
        json_files_from("org/typo", None)


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setenv(MODELSCOPE, "True")
    monkeypatch.setattr(model_source, "find_spec", lambda name: None)
    with pytest.raises(LaunchError, match="pip install modelscope"):
        prepare_modelscope()
