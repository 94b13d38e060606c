"""Validation examples are never trained on."""

import json
import logging

import pytest

from t5jax.data import summary
from t5jax.data.config import DataConfig
from t5jax.data.sources import base, leakage
from t5jax.errors import UserError
from t5jax.tasks import plain_text
from tests.pipelines import build_test_pipeline
from tests.task_support import load_mixture, write_files

TEXTS = [f"document number {index}" for index in range(1000)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "t5jax")


def format_table(texts, target="yes"):
    return "input\ttarget\n" + "".join(f"{text}\t{target}\n" for text in texts)


def read_texts(mixture, name, split="train"):
    (task,) = (task for task in mixture.tasks if task.name == name)
    return [
        record.get("text") or record["input"] for record in base.iterate_records(task.source, split)
    ]


@pytest.mark.parametrize(
    ("kind", "suffix", "serialize"),
    [("documents", "txt", "\n".join), ("pairs", "tsv", format_table)],
)
def test_validation_rows_are_excluded_and_counted(tmp_path, caplog, kind, suffix, serialize):
    contents = {
        "train": TEXTS[:100] + TEXTS[:5],
        "overlap": TEXTS[:10] + TEXTS[500:510],
        "same_overlap": TEXTS[:10] + TEXTS[600:610],
        "disjoint": TEXTS[500:510],
        "copy": TEXTS[:100],
    }
    write_files(
        tmp_path, {f"{name}.{suffix}": serialize(texts) for name, texts in contents.items()}
    )

    def load_with_validation_file(name):
        paths = {"train_files": f"train.{suffix}", "validation_files": name and f"{name}.{suffix}"}
        return load_mixture(files_hold=kind, **paths)

    def get_fingerprint(name):
        return load_with_validation_file(name).tasks[0].get_fingerprint("train")

    assert read_texts(load_with_validation_file("overlap"), "files") == TEXTS[10:100]
    assert "files: 15 of 105 training" in caplog.text
    assert (
        read_texts(load_with_validation_file("overlap"), "files", "validation")
        == contents["overlap"]
    )
    assert read_texts(load_with_validation_file("train"), "files") == contents["train"]
    assert get_fingerprint("disjoint") == get_fingerprint(None) != get_fingerprint("overlap")
    assert get_fingerprint("overlap") == get_fingerprint("same_overlap")
    with pytest.raises(UserError, match=r"All 105 training .* name the same file"):
        read_texts(load_with_validation_file("copy"), "files")


def test_pair_matches_by_input_and_any_target(tmp_path):
    rows = [("a  b", "x"), ("a b", "y"), ("a b", "z"), ("x", "a b")]
    train = "".join(json.dumps({"input": text, "target": target}) + "\n" for text, target in rows)
    validation = json.dumps({"input": "a b", "target": ["x", "y"]})
    write_files(tmp_path, {"train.jsonl": train, "dev.jsonl": validation})
    mixture = load_mixture(
        train_files="train.jsonl", validation_files="dev.jsonl", files_hold="pairs"
    )
    records = base.iterate_records(mixture.tasks[0].source, "train")
    assert [(record["input"], record["target"]) for record in records] == rows[2:]


def test_validation_files_are_excluded_across_members(tmp_path):
    german = [f"Dokument {index}" for index in range(20)]
    lines = {"en.txt": TEXTS[:20], "en.dev": TEXTS[:1], "dev.en": TEXTS[1:2], "dev.de": german[1:2]}
    lines |= {"train.en": TEXTS[:20], "train.de": german}
    write_files(tmp_path, {name: "\n".join(texts) for name, texts in lines.items()})
    write_files(tmp_path, {"a.tsv": format_table(TEXTS[:20]), "b.tsv": format_table(TEXTS[2:3])})
    members = {
        "corpus": {"documents": "{language}.txt", "validation_files": "{language}.dev"},
        "parallel": {"parallel": "train.{language}", "validation_files": "dev.{language}"},
        "table": {"pairs": "a.tsv"},
        "unseen": {"pairs": "b.tsv", "validation_files": "b.tsv", "rate": 0},
    }
    mixture = load_mixture(mixture=members)
    assert read_texts(mixture, "corpus_en") == TEXTS[3:20]
    assert read_texts(mixture, "parallel_en_de") == TEXTS[2:20]
    assert read_texts(mixture, "parallel_de_en") == german[:1] + german[2:]
    assert read_texts(mixture, "table") == TEXTS[1:2] + TEXTS[3:20]


@pytest.mark.parametrize("is_scanned", [True, False])
def test_holdout_documents_are_excluded_across_members(tmp_path, monkeypatch, is_scanned):
    if not is_scanned:
        monkeypatch.setattr(leakage, "MAX_SCANNED_BYTES", 100)
    write_files(
        tmp_path, {"a.txt": "\n".join(TEXTS[:500]), "b.txt": "\n".join(TEXTS), "c.txt": "other"}
    )
    members = {
        "a": {"documents": "a.txt"},
        "b": {"documents": "b.txt", "validation_files": "c.txt"},
    }
    mixture = load_mixture(mixture=members)
    holdout_texts = read_texts(mixture, "a", "validation")
    dropped = {*TEXTS} - {*read_texts(mixture, "b")}
    assert holdout_texts and dropped >= {*holdout_texts}
    assert (dropped == {*holdout_texts}) == is_scanned


def test_overlap_beyond_scan_limit_is_excluded_and_counted_lazily(
    tmp_path, monkeypatch, vocabulary_file
):
    monkeypatch.setattr(leakage, "MAX_SCANNED_BYTES", 1000)
    write_files(tmp_path, {"a.txt": "\n".join(TEXTS), "b.txt": "\n".join(TEXTS[990:])})
    settings = {"Data.train_files": "a.txt", "Data.validation_files": "b.txt"}
    pipeline = build_test_pipeline({**settings, "Tokenizer.path": str(vocabulary_file)})
    assert read_texts(pipeline.mixture, "files") == TEXTS[:990]
    assert list(summary.describe_skipped_records(pipeline)) == [
        "Left 10 validation example(s) out of the documents of files."
    ]
    unfiltered_task = load_mixture(train_files="a.txt").tasks[0]
    assert pipeline.fingerprints["files"] != unfiltered_task.get_fingerprint("train")


def test_vocab_excludes_holdout_documents(tmp_path):
    write_files(tmp_path, {"a.txt": "\n".join(TEXTS)})
    holdout_texts = read_texts(load_mixture(train_files="a.txt"), "files", "validation")
    texts = read_texts(plain_text.load_text_mixture(["a.txt"], DataConfig()), "text")
    assert holdout_texts and {*texts} == {*TEXTS} - {*holdout_texts}
