"""Launch files, pin files and keys files, as people write them."""

import json
from pathlib import Path

import pytest

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.schema import read_our_keys
from ascend_serving.config.sources.api_keys import KEYS, KEYS_FILE, digest, read_tenant_keys
from ascend_serving.config.sources.files import read_additional_config, read_data
from tests.support.launch_lines import ON, S


def read_yaml(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    return read_data(tmp_path / "a.yaml", "")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", json.dumps({S: ON}).encode("utf-8-sig")),
        ("a.json", json.dumps({S: ON}).encode("utf-16")),
        ("a.YML", f"# mine\r\n{S}:\r\n  enabled: true\r\n".encode("utf-8-sig")),
    ],
)
def test_launch_files(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_additional_config(f"@{tmp_path / name}") == {S: ON}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: [1", "not valid YAML"),
        ("", "is empty"),
        ("a: 1\nb: 2024-02-30", "2024-02-30 is no valid timestamp(.|\n)*line 2"),
        ("a: " + "9" * 5000, "line 1, has a number of over 100 digits"),
        ("a: 0x" + "f" * 5000, "over 100 digits"),
        ("a: !!bool maybe", "no valid bool"),
        ('a: "\\UFFFFFFFF"', "not valid YAML"),
        ("? [1]\n: 2", "not valid YAML"),
        ("7: a\n'7': b", "twice"),
        ("- 1", "must be an object"),
        ("a: 1\na: 2", "twice"),
        ("a: &a [*a]", "nested"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested"),
        ("#" * (1 << 21), "over 1 MiB"),
        ("".join(f"k{i}: &k{i} [{f'*k{i - 1},' * 9 if i else 1}]\n" for i in range(9)), "values"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_launch_files(tmp_path, text, cause):
    Path(tmp_path, "bad.yaml").write_text(text)
    with pytest.raises(LaunchError, match=cause):
        read_additional_config(f"@{tmp_path}/bad.yaml")


@pytest.mark.parametrize("digits", [200, 5000])
def test_a_huge_number_in_json_is_refused(digits):
    with pytest.raises(LaunchError, match="over 100 digits"):
        read_additional_config(f'{{"{S}": {{"chunk_size": {"9" * digits}}}}}')


@pytest.mark.parametrize("name", ["~nobody-at-all/a.yaml", "a" * 5000, "a\0b", "."])
def test_a_path_that_cannot_be_read_is_named(name):
    with pytest.raises(LaunchError, match="Cannot read"):
        read_additional_config(f"@{name}")


def test_names_stay_as_typed(tmp_path):
    names = ["007", "010", "1.10", "1.1", "no", "null", "1_000", "12:30", "0x1F", "2024-02-30"]
    tenants = "".join(f"    {name}: {{}}\n" for name in names)
    pins = "  cache: {pinned: [{text: 1.10, tenant: 010}]}"
    config = read_yaml(tmp_path, f"{S}:\n  tenants:\n{tenants}{pins}")
    keys = read_our_keys(config).ascend_scheduler_config
    assert list(keys.tenants) == names
    assert (keys.cache.pinned[0].text, keys.cache.pinned[0].tenant) == ("1.10", "010")


def test_values_are_what_they_look_like(tmp_path):
    values = read_yaml(tmp_path, "[010, 08, 1e3, 2_000, 0.80, 0x10, 1:30, 2024-02-29, yes]")
    assert values == [10, 8, 1000, 2000, 0.8, 16, "1:30", "2024-02-29", True]


def test_a_merged_key_may_be_overridden(tmp_path):
    text = "x: {a: &a {w: 1}, b: &b {<<: *a, w: 2}}\nc: {<<: *b, v: 3}"
    assert read_yaml(tmp_path, text)["c"] == {"w": 2, "v": 3}


@pytest.mark.parametrize(
    "text",
    [
        "a: k1, b=k2==",
        "# keys\r\n\r\na: 'k1'\r\n\"b\" : k2==  # new\r\n",
        "---\n- a: k1\n- b: k2==",
        "export a=k1\nexport b='k2=='",
        '"a:k1,b:k2=="',
    ],
)
def test_api_keys_as_people_type_them(monkeypatch, text):
    monkeypatch.setenv(KEYS, text)
    assert read_tenant_keys() == {digest("k1"): "a", digest("k2=="): "b"}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "hunter2",
        "hunter2=",
        "hunter2==",
        "a: hunter2, b: hunter2",
        "sk-hunter2: gold",
        "// old: hunter2",
        "; old: hunter2",
        "set a=hunter2",
        "{a: hunter2}",
        "a: [hunter2]",
        "a=hunter2;b=hunter3",
        "a: ${HUNTER2}",
        "a: null",
        "- name: gold\n  key: hunter2",
        f"{KEYS}=a:hunter2",
        "a\u200b: hunter2",
        pytest.param("a" + " " * 900_000 + "hunter2", id="a long line"),
    ],
)
def test_doubtful_api_keys_are_refused_without_being_shown(monkeypatch, tmp_path, text):
    (tmp_path / "keys").write_text(text)
    monkeypatch.setenv(KEYS_FILE, str(tmp_path / "keys"))
    with pytest.raises(LaunchError) as caught:
        read_tenant_keys()
    assert "hunter2" not in str(caught.value).lower()


def test_quotes_settle_a_doubt_about_a_key(monkeypatch):
    monkeypatch.setenv(KEYS, "'name': '$k1', Acme Corp: k2, export = k3")
    expected = {"$k1": "name", "k2": "Acme Corp", "k3": "export"}
    assert read_tenant_keys() == {digest(key): name for key, name in expected.items()}
