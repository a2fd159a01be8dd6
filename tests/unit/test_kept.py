"""The benchmarks keep vLLM's results only for as long as the code that made them stands."""

from benchmarks import kept


def test_a_result_is_made_once_for_each_input_and_code(tmp_path, monkeypatch):
    loop, made = tmp_path / "ascend_serving/simulation/loop.py", []
    loop.parent.mkdir(parents=True)
    hash_of = kept.code_hash.__wrapped__
    monkeypatch.setattr(kept, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(kept, "code_hash", lambda: hash_of(tmp_path))

    def result(code, inputs):
        loop.write_text(code)
        return kept.kept(inputs, lambda: made.append(0) or len(made))

    runs = [("step = 1", "a"), ("step = 1  # why", "a"), ("step = 1", "b"), ("step = 2", "a")]
    assert [result(*run) for run in runs] == [1, 1, 2, 3]
