"""Which files of a data set's directory are read."""

import json
import logging

import pytest

from t5jax.data.sources import base, language_files, splits
from t5jax.errors import UserError
from t5jax.vocabulary import Vocabulary
from tests import support
from tests.task_support import load_mixture, write_files

METADATA = (
    "README.md LICENSE LICENSE-APACHE license.txt CITATION.cff SHA256SUMS checksums.txt "
    "dataset_infos.json dataset-metadata.json load.py train.py download.sh .gitattributes data.md5 "
    "data_description.txt"
)


def create_files(directory, names):
    write_files(directory, {name: f"text of {name}\n" for name in names.split()})


def find_names(directory, split, pattern=""):
    paths = splits.find_split_files(str(directory / pattern), split)
    return " ".join(str(path.relative_to(directory)) for path in paths)


@pytest.mark.parametrize(
    ("train", "validation", "unused"),
    [
        (
            "data/train-00000-of-00002-0a1b2c3d4e5f6a7b.jsonl data/train-00001-of-00002.jsonl",
            "data/validation-00000-of-00001.jsonl",
            "data/test-00000-of-00001.jsonl data/unsupervised-00000-of-00001.jsonl",
        ),
        ("train.csv", "test.csv", "sample_submission.csv stores.csv archive.zip"),
        ("train.tsv", "dev.tsv", "test.tsv msr_paraphrase_train.txt original/in_domain_train.tsv"),
        ("train.tsv", "dev_matched.tsv dev_mismatched.tsv", "test_matched.tsv"),
        ("Train/neg/1.txt Train/pos/test_drive.txt", "Val/pos/1.txt", "Test/pos/1.txt"),
        ("train.de train.en", "newsdev2016.de newsdev2016.en", "newstest2016.de"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("drugsComTrain_raw.csv", "drugsComTest_raw.csv", ""),
        ("de/trainset.txt en/trainset.txt", "de/devset.txt en/devset.txt", "en/testset.txt"),
        ("corpus.txt notes.txt", "corpus_dev.txt", ""),
        ("train.jsonl", "val.jsonl", "train.csv train.parquet train.jsonl.gz val.csv"),
        ("c4-de.tfrecord-00000-of-00001.json.gz", "c4-de-validation.tfrecord-00000.json.gz", ""),
    ],
)
def test_directory_yields_only_requested_split(tmp_path, train, validation, unused):
    create_files(tmp_path, f"{train} {validation} {unused} {METADATA}")
    assert find_names(tmp_path, "train") == train
    assert find_names(tmp_path, "validation") == validation


@pytest.mark.parametrize(
    "names",
    [
        "contest.txt devil.txt latest.txt night_train.txt restraint.txt",
        "a_test_of_courage.txt emma.txt ivanhoe.txt kim.txt the_last_train.txt",
        "citation_intent.jsonl notes.md readme_pairs.csv",
    ],
)
def test_directory_without_splits_yields_all_data_files(tmp_path, names):
    create_files(tmp_path, f"{names} README.md")
    assert find_names(tmp_path, "train") == find_names(tmp_path, "validation") == names


def test_article_named_train_is_not_a_split(tmp_path):
    names = "Bus.txt Ferry.txt Train.txt Tram.txt"
    create_files(tmp_path, names)
    assert find_names(tmp_path, "train") == names


def test_glob_skips_only_metadata_and_other_splits(tmp_path):
    create_files(tmp_path, "train.txt extra.txt dev.txt test.txt README.txt")
    assert find_names(tmp_path, "train", "*.txt") == "extra.txt train.txt"
    assert find_names(tmp_path, "train", "test*") == "test.txt"
    create_files(tmp_path, "a.py b.py")
    assert find_names(tmp_path, "train", "*.py") == "a.py b.py"


def test_explicit_files_and_split_directories_are_used_regardless_of_split(tmp_path):
    create_files(tmp_path, "README.md test/test-0.txt test/test-1.txt test/LICENSE")
    assert find_names(tmp_path, "train", "README.md") == "README.md"
    assert find_names(tmp_path, "train", "test") == "test/test-0.txt test/test-1.txt"


@pytest.mark.parametrize(
    ("names", "split"),
    [
        ("dev.tsv test.tsv", "train"),
        ("dev-de.tsv dev-en.tsv", "train"),
        ("README.md load.py", "train"),
        ("train.tsv", "validation"),
    ],
)
def test_directory_without_requested_split_raises(tmp_path, names, split):
    create_files(tmp_path, names)
    with pytest.raises(UserError, match=f"no {split} split, only {names.replace(' ', ', ')}"):
        splits.find_split_files(str(tmp_path), split)


@pytest.mark.parametrize(
    ("pattern", "template"),
    [
        ("{language}", "{code}/{split}.txt"),
        ("{language}/*", "{code}/{split}.txt"),
        ("*.{language}", "{split}.{code}"),
    ],
)
def test_language_pattern_yields_only_requested_split(tmp_path, pattern, template):
    root, codes = tmp_path / "[2027] data", ("de", "en")
    names = [
        template.format(code=code, split=split)
        for code in codes
        for split in ("train", "dev", "test")
    ]
    create_files(root, " ".join([*names, "README.md", "LICENSE", "de/README.md", "tools/get.py"]))
    for split, word in [("train", "train"), ("validation", "dev")]:
        expected = {code: [root / template.format(code=code, split=word)] for code in codes}
        assert language_files.find_files(f"{root}/{pattern}", split) == expected


@pytest.mark.parametrize("kind", ["documents", "pairs"])
def test_member_reads_both_splits_of_directory_and_logs_selection(tmp_path, caplog, kind):
    caplog.set_level(logging.INFO, "t5jax")
    field = "text" if kind == "documents" else "input"
    create_files(tmp_path, METADATA)
    for name in ("train", "validation", "test"):
        write_files(tmp_path, {f"data/{name}-0.jsonl": json.dumps({field: name, "target": "yes"})})
    member = {kind: str(tmp_path), "validation_files": str(tmp_path)}
    (task,) = load_mixture(mixture={"member": member}).tasks
    for split in ("train", "validation"):
        assert [record[field] for record in base.iterate_records(task.source, split)] == [split]
    assert "using for training data/train-0.jsonl. Not used: CITATION.cff" in caplog.text


def test_eval_scores_the_validation_split_of_a_directory(run_cli, tmp_path):
    tables = {f"set/{name}.tsv": f"input\ttarget\nq\t{name}\n" for name in ("dev", "test", "train")}
    write_files(tmp_path, {**tables, "set/README.md": "# About", "predictions.txt": "dev\n"})
    arguments = "--predictions", tmp_path / "predictions.txt", "--output-dir", tmp_path / "scores"
    run_cli("eval", "--files", tmp_path / "set", *arguments)
    results = json.loads((tmp_path / "scores" / "results.json").read_text())["files"]
    assert (results["examples"], results["accuracy"]) == (1, 100)


def test_vocab_trains_on_the_training_split(run_cli, tmp_path):
    texts = {
        "train.txt": "\n".join(support.generate_documents(200)),
        "test.txt": "zebra quiz\n" * 200,
    }
    write_files(tmp_path / "set", {**texts, "README.md": "zebra quiz\n" * 200})
    run_cli("vocab", "--input", tmp_path / "set", "--output", tmp_path / "v.model", "--size", 310)
    harbour, zebra = Vocabulary.load(str(tmp_path / "v.model")).encode(["harbour", "zebra"])
    assert len(harbour) < 4 < len(zebra)
