import pytest

from ascend_serving.bench.trace_file import read_trace
from ascend_serving.errors import UserError

HEAD = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CLEAN = HEAD + "2026-03-14 09:00:00.0,1200,7\n2026-03-14 09:00:01.5,30,8\n"


def read(tmp_path, text):
    (tmp_path / "trace").write_bytes(text.encode())
    return read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "March traffic\n\n" + CLEAN.replace(",", ";").lower() + ";;\n\n",
        CLEAN.replace("2026-03-14", "14/03/2026").replace("1200", '"1,200"'),
        HEAD + "11.5,30,8\n10,1200.0,7\n",
        '{"timestamp": 0, "input_length": 1200, "output_length": 7}\n\n'
        '{"timestamp": 1500, "input_length": 30, "output_length": 8, "hash_ids": [4]}',
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    trace = read(tmp_path, text)
    columns = [trace.arrivals.tolist(), trace.prompts.tolist(), trace.outputs.tolist()]
    assert columns == [[0, 1.5], [1200, 30], [7, 8]]


@pytest.mark.parametrize(
    "text",
    [
        HEAD.strip() + ",Tenant,Priority\n1,5,5,NA,-1\n0,5,5,7,\n2,5,5,,3\n",
        '{"timestamp": 1, "input_length": 5, "output_length": 5, "tenant": "NA", "priority": -1}\n'
        '{"timestamp": 0, "input_length": 5, "output_length": 5, "tenant": 7}\n'
        '{"timestamp": 2, "input_length": 5, "output_length": 5, "priority": 3}',
    ],
)
def test_tenant_and_priority_columns(tmp_path, text):
    assert read(tmp_path, text).labels == {"tenant": ["7", "NA", None], "priority": [0, -1, 3]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        (HEAD, "no requests"),
        (CLEAN.replace("1200", "1.200"), "line 2: the prompt value is '1.200'"),
        (CLEAN.replace(",8", ","), "line 3: the output value is missing"),
        (CLEAN.replace("1200", "1,200"), "more fields"),
        (HEAD + "01/02/2026 10:00,5,5\n02/02/2026 10:00,5,5\n", "either way round"),
        (HEAD.strip() + ",priority\n0,5,5,high\n", "line 2: the priority value is 'high'"),
        ('{"timestamp": 0, "input_length": 5', "line 1 is not one whole JSON object"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, text)
