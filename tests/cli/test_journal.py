"""`predict`, `score` and `embed` resume from the journal after an interruption."""

import json
import random
import signal
import subprocess

import numpy as np
import pytest

import t5jax
from t5jax.cli.journal import Journal, open_journal
from t5jax.errors import UserError
from t5jax.inference import predictor
from tests import support

TEXTS = [text[:20] for text in support.generate_documents(12)]
SAMPLING = "predict", "--max-length", 6, "--temperature", 1.0


@pytest.fixture
def run_command(run_cli, pretrained_run, tmp_path, monkeypatch):
    """Runs a command, interrupted after `max_rows`, and returns the number of computed rows."""
    monkeypatch.setattr(predictor, "WINDOW_SIZE", 8)
    add_row = Journal.add_row

    def count_computed_rows(
        *flags, output="out.jsonl", max_rows=None, texts=TEXTS, checkpoint=pretrained_run
    ):
        indices = []

        def add_row_or_fail(journal, index, *arguments):
            if len(indices) == max_rows:
                raise UserError("Interrupted.")
            indices.append(index)
            add_row(journal, index, *arguments)

        monkeypatch.setattr(Journal, "add_row", add_row_or_fail)
        (tmp_path / "in.csv").write_text(
            "input,target\n" + "".join(f"{text},bay\n" for text in texts)
        )
        files = "--input", tmp_path / "in.csv", "--output", tmp_path / output
        run_cli(*flags, "--checkpoint", checkpoint, *files, status=int(max_rows is not None))
        return len(indices)

    return count_computed_rows


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_rows(rows, expected_rows):
    assert len(rows) == len(expected_rows)
    for row, expected in zip(rows, expected_rows, strict=True):
        for name in {"score", "embedding"} & expected.keys():
            expected[name] = pytest.approx(expected[name], abs=1e-4)
        assert row == expected


@pytest.mark.parametrize(
    "flags",
    [
        ("embed",),
        *(pytest.param(flags, marks=pytest.mark.slow) for flags in (SAMPLING, ("score",))),
    ],
    ids=lambda flags: flags[0],
)
def test_resumed_output_matches_uninterrupted_output(run_command, tmp_path, flags):
    run_command(*flags, max_rows=3)
    assert not (tmp_path / "out.jsonl").exists()
    run_command(*flags, max_rows=6)
    assert run_command(*flags) == 3
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", "out.jsonl"}
    rows = read_rows(tmp_path / "out.jsonl")
    assert [row["input"] for row in rows] == [text.strip() for text in TEXTS]
    seed_flags = ("--seed", rows[0]["decoding"]["seed"]) if flags is SAMPLING else ()
    assert run_command(*flags, *seed_flags, output="expected.jsonl") == 12
    assert_same_rows(rows, read_rows(tmp_path / "expected.jsonl"))


@pytest.mark.parametrize("flags", [("--prefix", "a:"), ("--max-input-length", 4)])
def test_no_row_is_reused_with_different_options(run_command, flags):
    run_command("embed", max_rows=5)
    assert run_command("embed", *flags) == 12


@pytest.mark.slow
def test_no_row_is_reused_with_different_seed(run_command):
    run_command(*SAMPLING, "--seed", 1, max_rows=5)
    assert run_command(*SAMPLING, "--seed", 2) == 12


def test_no_row_is_reused_from_another_model_or_command(run_command):
    run_command("embed", max_rows=5)
    assert run_command("embed", checkpoint=support.FIXTURES / "format_1") == 12
    run_command("embed", "--overwrite", max_rows=5)
    assert run_command("score", "--overwrite") == 12


def test_changed_rows_are_recomputed(run_command, tmp_path):
    run_command("score", max_rows=11)
    texts = ["the new row", *TEXTS[1:8]]
    assert run_command("score", texts=texts) == 1
    run_command("score", texts=texts, output="expected.jsonl")
    assert_same_rows(read_rows(tmp_path / "out.jsonl"), read_rows(tmp_path / "expected.jsonl"))


def test_truncated_journal_keeps_complete_entries(tmp_path):
    path, lines = tmp_path / "journal", ["ä\tb", "", "c"]
    with path.open("a+b") as file:
        journal = Journal(file, "fingerprint")
        for index in (2, 0, 1):
            journal.add_row(index, {"input": index}, lines[index])
    content = path.read_bytes()
    for size in range(len(content) + 1):
        path.write_bytes(content[:size])
        with path.open("a+b") as file:
            journal = Journal(file, "fingerprint")
            for index, line in enumerate(lines):
                if not journal.has_row(index, {"input": index}):
                    journal.add_row(index, {"input": index}, line)
            assert list(journal.read_lines()) == lines
        assert journal.reused_count == max(0, content[:size].count(b"\n") - 1)


def test_journal_lock_rejects_concurrent_writer(tmp_path):
    with (
        open_journal(tmp_path / "out", "a"),
        pytest.raises(UserError, match="Another t5jax process"),
        open_journal(tmp_path / "out", "a"),
    ):
        pass


@pytest.mark.slow
def test_sigterm_loses_no_finished_row(run_cli, pretrained_run, tmp_path):
    texts = random.Random(0).choices(support.WORDS, k=predictor.WINDOW_SIZE + 1)
    (tmp_path / "in.txt").write_text("".join(f"{text}\n" for text in texts))
    command = "embed", "--checkpoint", pretrained_run, "--output", tmp_path / "out.jsonl", "--input"
    process = support.start_t5jax(*command, "-", stdin=subprocess.PIPE)
    process.stdin.write((tmp_path / "in.txt").read_text())
    process.stdin.flush()  # The pipe stays open, so the process cannot finish.
    support.wait_until(
        lambda: any(path.stat().st_size > 2000 for path in tmp_path.glob(".*journal")), process
    )
    process.terminate()
    support.wait_for_exit(process, expected_status=-signal.SIGTERM)
    assert "Resumed" in run_cli(*command, tmp_path / "in.txt").err
    rows = read_rows(tmp_path / "out.jsonl")
    assert [row["input"] for row in rows] == texts
    expected = t5jax.load(pretrained_run).embed(texts)
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-4)
