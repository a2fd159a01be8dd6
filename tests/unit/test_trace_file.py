import json

import pytest

from ascend_serving.errors import UserError
from ascend_serving.traces.formats.files import read_trace

HEAD = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CLEAN = HEAD + "2026-03-14 09:00:00.0,1200,7\n2026-03-14 09:00:01.5,30,8\n"


def read(tmp_path, text, unit=None, warn=lambda doubt: None):
    (tmp_path / "trace").write_bytes(text.encode())
    return read_trace(tmp_path / "trace", unit, warn)


def as_csv(times):
    return HEAD + "".join(f'"{time}",5,5\n' for time in times.split("|"))


def as_jsonl(times):
    row = '{{"timestamp": {}, "input_length": 5, "output_length": 5}}\n'
    return "".join(map(row.format, times.split("|")))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "March traffic\n\n" + CLEAN.replace(",", ";").lower() + ";;\n\n",
        CLEAN.replace("2026-03-14", "14/03/2026").replace("1200", '"1,200"'),
        HEAD.replace(",", ";") + "0;1.2E+03;7\n1,5;30;8\n",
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
        ("", "no requests"),
        ("notes", "no header"),
        (HEAD, "no requests"),
        (CLEAN.replace("1200", "1.200"), "line 2: the prompt value is '1.200'"),
        (CLEAN.replace(",8", ","), "line 3: the output value is missing"),
        (CLEAN.replace("1200", "1,200"), "more fields"),
        (HEAD + "01/02/2026 10:00,5,5\n02/02/2026 10:00,5,5\n", "either way round"),
        (HEAD.strip() + ",priority\n0,5,5,high\n", "line 2: the priority value is 'high'"),
        (HEAD.strip() + ",tenant\n0,5,5,\x1b[1mgold\n", "control characters"),
        (HEAD.strip() + ",hash_ids\n0,5,5,[a3f9]\n", "line 2: hash_ids"),
        (HEAD.replace(",", ";") + "0;5;5\n1,500;5;5\n", "line 3: the timestamp"),
        ('{"timestamp": 0, "input_length": 5', "line 1 is not one whole JSON object"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        *map(
            as_csv,
            [
                "15:46.7|15:51.0|15:52.7",
                "59:56.7|00:01.0|00:02.7",
                "15:46,7|15:51,0|15:52,7",
                "23:59:56.7|00:00:01|00:00:02.7",
                "00:00:01|23:59:56.7|00:00:02.7",
                "11:59:56.7 PM|12:00:01 AM|12:00:02.7 am",
                "25:59:56.7|26:00:01|26:00:02.7",
                "2026-12-31 23:59:56,7|2027-01-01 00:00:01,0|2027-01-01 00:00:02,7",
                "2026-03-14T09:00:00Z|2026-03-14T10:00:04.3+01:00|2026-03-14T09:00:06Z",
            ],
        ),
        *(
            form(times)
            for form in (as_csv, as_jsonl)
            for times in (
                "1773478800|1773478804.3|1773478806",
                "1773478800000|1773478804300|1773478806000",
                "1773478800000000|1773478804300000|1773478806000000",
                "1773478800000000000|1773478804300000000|1773478806000000000",
            )
        ),
    ],
)
def test_times_mean_what_their_author_meant(tmp_path, text):
    arrivals = read(tmp_path, text, warn=pytest.fail).arrivals
    assert arrivals.tolist() == pytest.approx([0, 4.3, 6], abs=1e-5)


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        (as_csv("15:46|15:51"), "hours and minutes, or minutes and seconds"),
        (as_csv("20:00:00|09:00:00"), "line 3.*passed midnight"),
        (as_csv("45:00.0|10:00.0"), "line 3.*passed the hour"),
        (as_csv("15:46.7|09:15:47"), "line 3.*one form"),
        (as_csv("2026-03-14 15:46.7|2026-03-14 15:51.0"), "lacks a part"),
        (as_csv("Dec 31 23:59:59|Jan 1 00:00:01"), "YYYY"),
        (as_csv("2026-03-14 09:00:00Z|2026-03-14 09:00:01"), "line 3.*zone"),
        (as_csv("1970-01-01 00:00:00|2026-03-14 09:00:00|2026-03-14 09:00:01"), "line 2.*years"),
        (as_csv("2026-03-14 09:00:00|now"), "line 3"),
        (as_csv("1.77348E+12|1.77348E+12"), "rounded"),
        (as_csv("20260314090059|20260314090100"), "unit is unclear"),
        (as_csv("1773478800|1773478801|1773478802000"), "line 4"),
        (as_jsonl("1773478800|0|1773478801"), "line 2.*Unix times"),
        (as_jsonl("0|0.4|1.5"), "may be seconds"),
        (as_csv("0|1e999"), "line 3"),
    ],
)
def test_doubtful_times_are_refused(tmp_path, text, doubt):
    with pytest.raises(UserError, match=doubt):
        read(tmp_path, text)


@pytest.mark.parametrize(("text", "unit"), [(as_jsonl("0|2"), "s"), (as_csv("0|2000"), "ms")])
def test_an_unlikely_rate_is_named_and_the_users_unit_settles_it(tmp_path, text, unit):
    doubts = []
    read(tmp_path, text, warn=doubts.append)
    assert len(doubts) == 1 and "--time-unit" in doubts[0]
    assert read(tmp_path, text, unit, pytest.fail).arrivals.tolist() == [0, 2]


def test_names_that_look_like_numbers_stay_as_typed(tmp_path):
    rows = [as_jsonl("0").replace("}", f', "tenant": {name}}}') for name in ("1.10", "1.1", "7")]
    assert read(tmp_path, "".join(rows)).labels["tenant"] == ["1.10", "1.1", "7"]


@pytest.mark.parametrize("ids", ["[10, 2]", "10 2", "[10.0, 2.0]", "['10', '2']"])
def test_hash_ids_in_a_table(tmp_path, ids):
    assert read(tmp_path, f'{HEAD.strip()},hash_ids\n0,5,5,"{ids}"\n').prefixes[0] == [10, 2]


@pytest.mark.parametrize("block", [16, 64, 512])
def test_the_size_of_a_block_follows_from_the_ids_and_the_lengths(tmp_path, block):
    def row(number):
        ids = [0, *range(1000 * number, 1000 * number + -(-(2000 + number) // block) - 1)]
        return {"timestamp": 1000 * number, "input_length": 2000 + number, "hash_ids": ids}

    lines = (json.dumps(row(number) | {"output_length": 5}) for number in range(1, 9))
    trace = read(tmp_path, "\n".join(lines))
    columns = zip(*(trace.prompt_tokens(index, 0) for index in range(8)), strict=False)
    assert trace.prefix_block == sum(len(set(column)) == 1 for column in columns) == block


def test_burstgpt_is_read_and_a_failed_request_gets_the_mean_answer(tmp_path):
    head, warnings = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n", []
    rows = "5,ChatGPT,472,18,490,Conversation log\n6,GPT-4,90,0,90,API log\n"
    rows += "7,GPT-4,0,0,0,API log\n8,ChatGPT,30,22,52,API log\n"
    trace = read(tmp_path, head + rows, warn=warnings.append)
    columns = [trace.arrivals.tolist(), trace.prompts.tolist(), trace.outputs.tolist()]
    assert columns == [[0, 1, 3], [472, 90, 30], [18, 20, 22]] and len(warnings) == 2


@pytest.mark.parametrize("indent", [None, 2])
def test_a_result_of_vllm_bench_serve_is_read(tmp_path, indent):
    summary = {"date": "20260314-090000", "num_prompts": 2, "request_rate": "inf"}
    details = {"input_lens": [30, 1200], "output_lens": [8, 7], "start_times": [9e5 + 1.5, 9e5]}
    trace = read(tmp_path, json.dumps(summary | details, indent=indent))
    columns = [trace.arrivals.tolist(), trace.prompts.tolist(), trace.outputs.tolist()]
    assert columns == [[0, 1.5], [1200, 30], [7, 8]]
    with pytest.raises(UserError, match="--save-detailed"):
        read(tmp_path, json.dumps(summary, indent=indent))
