"""The files of `t5jax eval`: matching `--predictions` to the data, and writing `--output-dir`."""

import json

import pytest

from tests.evaluation.test_evaluation import format_jsonl
from tests.task_support import write_files

PAIRS = "input\ttarget\na\tone\nb\ttwo\na\tthree\n"


@pytest.fixture
def make_flags(tmp_path):
    def write_inputs(predictions, filename="p.jsonl", pairs=PAIRS, pairs_filename="pairs.tsv"):
        write_files(tmp_path, {pairs_filename: pairs, filename: predictions})
        files = "--files", tmp_path / pairs_filename, "--predictions", tmp_path / filename
        return "eval", *files, "--output-dir", tmp_path / "out"

    return write_inputs


@pytest.fixture
def get_accuracy(run_cli, tmp_path):
    def run_command(*args):
        run_cli(*args, "--overwrite")
        (scores,) = json.loads((tmp_path / "out/results.json").read_text()).values()
        return scores["accuracy"]

    return run_command


def format_rows(*pairs):
    return format_jsonl(*({"input": text, "prediction": prediction} for text, prediction in pairs))


@pytest.mark.parametrize(
    "rows",
    [
        [("a", "one"), ("b", "two"), ("a", "three")],
        [("b", "two"), ("a", "one"), ("c", "extra"), ("a", "three")],
        [("say: a", "one"), ("say: b", "two"), ("say: a", "three")],
        [("a", "<pad> one</s>"), ("", ""), ("b ", "two"), ("a", "three")],
    ],
)
def test_rows_are_matched_by_input(make_flags, get_accuracy, rows):
    assert get_accuracy(*make_flags(format_rows(*rows))) == 100


@pytest.mark.parametrize(
    "inputs", [["say: b", "say: a", "say: a"], ["a", "x", "a"], ["xa", "xb", "xa"], ["a"]]
)
def test_mismatched_inputs_are_rejected(make_flags, get_cli_error, inputs):
    message = get_cli_error(*make_flags(format_rows(*((text, "one") for text in inputs))))
    assert "has no prediction for" in message


def test_reordered_rows_are_matched_with_a_prefix(make_flags, get_accuracy):
    rows = format_rows(("say: b", "two"), ("say: a", "one"), ("say: a", "three"))
    assert get_accuracy(*make_flags(rows), "--prefix", "say:") == 100


def test_rows_of_an_official_task_are_matched_by_index(get_accuracy, get_cli_error, tmp_path):
    records = [{"idx": n, "question": "q", "passage": f"p{n}", "label": n == 0} for n in range(3)]
    rows = [{"idx": n, "prediction": n == 0} for n in (2, 1, 0)]
    write_files(tmp_path, {"val.jsonl": format_jsonl(*records), "p.jsonl": format_jsonl(*rows)})
    task_flags = "--task", "super_glue_boolq", "--data-dir", tmp_path
    flags = *task_flags, "--predictions", tmp_path / "p.jsonl", "--output-dir", tmp_path / "out"
    assert get_accuracy("eval", *flags) == 100
    write_files(tmp_path, {"p.jsonl": format_jsonl(*rows[:2], {"idx": 7, "prediction": True})})
    assert "no row whose `idx` is 0" in get_cli_error("eval", *flags)


@pytest.mark.parametrize(
    ("targets", "filename", "predictions"),
    [
        (['{"a": 1}', '{"b": 2}'], "p.txt", '{"a": 1}\n{"b": 2}\n'),
        (["a\u2028b", "c\x0cd"], "p.txt", "a\u2028b\nc\x0cd\n"),
        (
            ["a\nb", "c\n d"],
            "p.jsonl",
            format_jsonl({"prediction": "a\nb"}, {"prediction": "c\n d"}),
        ),
        ([True, 2.5], "p.jsonl", format_jsonl({"prediction": True}, {"prediction": 2.5})),
        (
            [["a", "b"], []],
            "p.jsonl",
            format_jsonl({"prediction": ["b", "a"]}, {"prediction": None}),
        ),
        ([["a", "b"], []], "p.txt", "b, a\n\n"),
    ],
)
def test_predictions_may_contain_any_text(make_flags, get_accuracy, targets, filename, predictions):
    pairs = format_jsonl(*({"input": f"q{n}", "label": target} for n, target in enumerate(targets)))
    assert get_accuracy(*make_flags(predictions, filename, pairs, "pairs.jsonl")) == 100


def test_predictions_without_the_target_line_breaks_are_incorrect(
    make_flags, run_cli, get_accuracy
):
    flags = make_flags(
        "a b\n", "p.txt", format_jsonl({"input": "q", "target": "a\nb"}), "pairs.jsonl"
    )
    assert "1 answers differ from their targets only in line breaks" in run_cli(*flags).out
    assert get_accuracy(*flags) == 0


def test_blank_rows_of_a_table_keep_their_line_numbers(make_flags, get_accuracy, tmp_path):
    table = {"pairs": "input,target\na,one\n,\nb,two\n", "pairs_filename": "pairs.csv"}
    for lines in ("one\n\ntwo\n", "one\ntwo\n", "one\ntwo\n\n"):
        assert get_accuracy(*make_flags(lines, "p.txt", **table)) == 100
    written = (tmp_path / "out/files.predictions.jsonl").read_text()
    assert [json.loads(line)["input"] for line in written.splitlines()] == ["a", "", "b"]
    assert get_accuracy(*make_flags(written, **table)) == 100


def test_line_count_mismatch_is_rejected_even_with_a_limit(make_flags, get_accuracy, get_cli_error):
    for lines in ("one\ntwo\n", "one\ntwo\nwrong\n"):
        assert get_accuracy(*make_flags(lines, "p.txt"), "--limit", 2) == 100
    for lines in ("one\n", "answer\none\ntwo\nthree\n"):
        assert "the data has 3 examples" in get_cli_error(*make_flags(lines, "p.txt"), "--limit", 2)
    assert "is a table" in get_cli_error(*make_flags('one\n"two, or so"\nthree\n', "p.csv"))


def test_inapplicable_flags_are_rejected(make_flags, get_cli_error):
    for flag in ("--beam-size", "--max-input-length"):
        assert f"{flag} does not apply" in get_cli_error(*make_flags(""), flag, 2)


@pytest.mark.parametrize(
    "filename", ["results.md", "results.json", "details.json", "files.predictions.jsonl"]
)
def test_user_files_are_not_overwritten(make_flags, run_cli, get_cli_error, tmp_path, filename):
    flags = make_flags("one\ntwo\nthree\n", "p.txt")
    (directory := tmp_path / "out").mkdir()
    write_files(directory, {filename: "[1]", "notes.txt": "mine"})
    assert f"{filename} exists" in get_cli_error(*flags)
    assert sorted(path.read_text() for path in directory.iterdir()) == ["[1]", "mine"]
    run_cli(*flags, "--overwrite")
    run_cli(*flags)
    assert (directory / "notes.txt").read_text() == "mine"


def test_edited_results_table_is_not_overwritten(make_flags, run_cli, get_cli_error, tmp_path):
    run_cli(*(flags := make_flags("one\ntwo\nthree\n", "p.txt")))
    with (tmp_path / "out/results.md").open("a") as file:
        file.write("\nMy conclusions.\n")
    assert "results.md exists" in get_cli_error(*flags)


def test_missing_submission_files_are_reported(run_cli, get_cli_error, tmp_path):
    write_files(tmp_path, {"test.tsv": "index\tsentence\n0\ta\n", "p.txt": "positive\n"})
    (submission := tmp_path / "out/submission").mkdir(parents=True)
    write_files(submission, {"mine.tsv": "mine"})
    files = "--data-dir", tmp_path, "--predictions", tmp_path / "p.txt"
    flags = "eval", *files, "--split", "test", "--output-dir", tmp_path / "out"
    missing_names = ["MRPC", "STS-B", "QQP", "MNLI-m", "MNLI-mm", "QNLI", "RTE", "WNLI", "AX"]
    missing_files = ", ".join(f"{name}.tsv" for name in missing_names) + "."

    assert f"all 11 files, and submission/ lacks SST-2.tsv, {missing_files}" in (
        run_cli(*flags, "--task", "glue_cola").out
    )
    assert f"lacks {missing_files}" in run_cli(*flags, "--task", "glue_sst2").out
    assert "glue_wnli_referent" in (tmp_path / "out/details.json").read_text()
    assert "lacks SST-2.tsv" in run_cli(*flags, "--task", "glue_cola", "--overwrite").out
    assert sorted(path.name for path in submission.iterdir()) == ["CoLA.tsv", "mine.tsv"]

    write_files(submission, {f"{name}.tsv": "" for name in ("SST-2", *missing_names)})
    assert "lacks" not in run_cli(*flags, "--task", "glue_cola").out
    assert "SST-2.tsv exists" in get_cli_error(*flags, "--task", "glue_sst2")
