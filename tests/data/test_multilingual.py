"""Multilingual corpora: their mixing rates, their vocabulary, and training runs on them."""

import csv
import gzip
import itertools
import json
from collections import Counter

import pytest

from t5jax import tasks
from t5jax.data.config import DataConfig
from t5jax.data.examples import Lengths
from t5jax.data.sources import base, language_files
from t5jax.data.sources.leakage import is_holdout_text
from t5jax.data.sources.text_corpus import Corpus
from t5jax.data.task import ReadOptions
from t5jax.data.vocabulary_training import sample_mixture_sentences
from t5jax.errors import UserError
from t5jax.tasks import mc4
from t5jax.vocabulary import UNK_ID, Vocabulary
from tests import support, tfds_support
from tests.pipelines import build_test_pipeline
from tests.task_support import (
    get_mixing_fractions,
    load_mixture,
    normalize_rates,
    read_records,
    write_files,
)


def encode_shard(texts):
    return gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())


@pytest.fixture
def crawl(tmp_path):
    """A directory in the format of `t5jax clean`. The only Zulu page is in the holdout split."""
    holdout = next(filter(is_holdout_text, support.generate_documents(2000)))
    pages = {
        "c4-en.tfrecord-00000-of-00002": support.generate_documents(600),
        "c4-en.tfrecord-00001-of-00002": support.generate_documents(400, seed=1),
        "c4-en-validation.tfrecord-00000-of-00001": ["the fog"],
        "c4-ru-Latn.tfrecord-00000-of-00001": support.generate_documents(100, seed=2),
        "c4-iw.tfrecord-00000-of-00001": ["שלום עולם"],
        "c4-zu.tfrecord-00000-of-00001": [holdout],
        "c4-sw-validation.tfrecord-00000-of-00001": ["habari"],
        "c4-und.tfrecord-00000-of-00001": ["???"],
    }
    write_files(
        tmp_path / "crawl",
        {f"{name}.json.gz": encode_shard(texts) for name, texts in pages.items()},
    )
    write_files(tmp_path / "crawl", {"report.json": "{}"})
    return tmp_path / "crawl"


def test_languages_and_mixing_fractions_match_mc4(test_data_root, monkeypatch):
    with (test_data_root / "spec" / "mc4_languages.csv").open() as file:
        rows = {row["code"]: row for row in csv.DictReader(file)}
    assert sorted(rows) == mc4.LANGUAGES
    monkeypatch.setattr(mc4._TfdsBackend, "list_languages", lambda self: list(rows))
    monkeypatch.setattr(
        mc4.SourceView,
        "count_records",
        lambda self, split: int(rows[self.split_specs[split].splits[0]]["pages"]),
    )
    expected = {code: float(row["share_alpha_0.3"]) / 100 for code, row in rows.items()}
    assert get_mixing_fractions(load_mixture("mc4"), "language") == pytest.approx(
        expected, abs=6e-6
    )


@pytest.mark.parametrize(
    ("alpha", "expected"),
    [
        (0.7, [0.9602, 0.0382, 0.0015]),
        (0.3, [0.7609, 0.1911, 0.048]),
        (0.1, [0.4928, 0.311, 0.1962]),
    ],
)
def test_user_files_are_mixed_by_text_bytes(tmp_path, alpha, expected):
    line = "é" * 25  # 50 bytes of text, and 150 in JSON.
    write_files(tmp_path, {"a.txt": f"{line}\n" * 20000, "b.jsonl.gz": encode_shard([line] * 200)})
    write_files(tmp_path, {"c.jsonl": f"{json.dumps({'text': line})}\n" * 2})
    mixture = load_mixture(train_files=tmp_path / "{language}.*", language_alpha=alpha)
    assert list(get_mixing_fractions(mixture).values()) == pytest.approx(expected, abs=1e-4)


def test_corpus_size_is_extrapolated_from_prefix(tmp_path):
    texts = support.generate_documents(9000)
    write_files(
        tmp_path, {"a.json.gz": encode_shard(texts[:6000]), "b.json.gz": encode_shard(texts[6000:])}
    )
    size = Corpus.from_paths(sorted(tmp_path.iterdir())).estimate_size(60_000)
    assert size == pytest.approx((9000, sum(map(len, texts))), rel=0.1)


def test_real_languages_are_sampled_at_expected_fractions(test_data_root, vocabulary):
    sizes = {}
    for path in (test_data_root / "data" / "text_multi").iterdir():
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            sizes[path.name[:2]] = sum(
                len(json.loads(line)["text"].strip().encode()) for line in file
            )
    expected = normalize_rates({language: size**0.3 for language, size in sizes.items()})
    mixture = load_mixture(train_files=test_data_root / "data" / "text_multi" / "{language}.jsonl*")
    assert get_mixing_fractions(mixture, "language") == pytest.approx(expected)

    sample_counts, previous_positions = Counter(), {}
    stream = mixture.iterate_examples(ReadOptions("train", vocabulary, Lengths(32, 8)))
    for _, (_, positions) in itertools.islice(stream, 10_000):
        sample_counts.update(
            name[-2:] for name in positions if positions[name] != previous_positions.get(name)
        )
        previous_positions = positions
    assert normalize_rates(sample_counts) == pytest.approx(expected, abs=0.008)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("flat/{language}.jsonl*", {"de": 1, "ru-Latn": 1}),
        ("./flat/{language}*", {"de": 2, "ru-Latn": 1}),
        ("flat/{language}-[0-9].txt", {"de": 1}),
        ("deep/{language}", {"english": 2}),
        ("**/{language}/?.txt", {"english": 2}),
    ],
)
def test_pattern_groups_files_by_language(tmp_path, monkeypatch, pattern, expected):
    names = (
        "flat/de.jsonl flat/ru-Latn.jsonl.gz flat/de-1.txt deep/english/a.txt deep/english/b.txt"
    )
    write_files(tmp_path, dict.fromkeys(names.split(), "text"))
    monkeypatch.chdir(tmp_path)
    assert {
        code: len(paths) for code, paths in language_files.find_files(pattern).items()
    } == expected


def test_pairs_by_language_are_mixed_by_row_count(tmp_path):
    write_files(
        tmp_path, {"a.tsv": "input\ttarget\n" + "x\ty\n" * 9, "b.tsv": "input\ttarget\nx\ty\n"}
    )
    paths_by_language = {"de": str(tmp_path / "a.tsv"), "sw": str(tmp_path / "b.tsv")}
    mixture = load_mixture(train_files=paths_by_language, files_hold="pairs", language_alpha=0.5)
    assert get_mixing_fractions(mixture) == {"files_de": 0.75, "files_sw": 0.25}
    validation_mixture = load_mixture(
        validation_files=tmp_path / "{language}.tsv", files_hold="pairs"
    )
    assert [task.count_records("validation") for task in validation_mixture.tasks] == [9, 1]


def test_languages_are_detected_from_shard_directory(crawl, caplog):
    mixture = load_mixture("mc4_span_corruption", data_dir=crawl)
    expected = normalize_rates({"en": 1000**0.3, "iw": 1, "ru-Latn": 100**0.3})
    assert get_mixing_fractions(mixture, "language") == pytest.approx(expected)
    assert "zu has no text" in caplog.text
    assert "sw has no text" in caplog.text
    assert read_records("mc4_span_corruption_en", "validation", data_dir=crawl) == [
        {"text": "the fog"}
    ]
    subset = load_mixture("mc4_span_corruption", data_dir=crawl, languages="he,und")
    assert get_mixing_fractions(subset, "language") == {"iw": 0.5, "und": 0.5}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "mc4", "data_dir": "crawl", "languages": ["fr"]}, "no language fr in crawl"),
        ({"name": "mc4", "data_dir": "."}, "no shard of mC4"),
        ({"name": "glue", "languages": ["en"]}, "LANGUAGES goes with"),
        ({"train_files": "crawl/{language}.txt"}, "No file matches"),
        ({"train_files": "crawl/c4-{language}.*", "validation_files": "crawl/*"}, "has no {lang"),
    ],
)
def test_invalid_config_raises_specific_error(crawl, monkeypatch, config, message):
    monkeypatch.chdir(crawl.parent)
    with pytest.raises(UserError, match=message):
        load_mixture(**config)


def test_corrupt_shard_raises_instead_of_skipping_language(crawl):
    write_files(crawl, {"c4-fr.tfrecord-00000-of-00001.json.gz": "not gzip"})
    with pytest.raises(UserError, match=r"c4-fr.*cannot be read"):
        load_mixture("mc4", data_dir=crawl)


def test_data_study_corpora_find_their_files(tmp_path):
    directories = {"c4": "en", "c4_unfiltered": "en.noclean", "c4_realnewslike": "realnewslike"}
    write_files(
        tmp_path,
        {
            f"{directory}/c4-train.00000-of-00001.json.gz": encode_shard([directory])
            for directory in directories.values()
        },
    )
    write_files(
        tmp_path, {"wikipedia.jsonl.gz": encode_shard(["one article"]), "books/a.txt": "a novel"}
    )

    def read_texts(name, data_directory=tmp_path):
        return [
            record["text"]
            for record in read_records(f"{name}_span_corruption", "train", data_dir=data_directory)
        ]

    assert {name: read_texts(name) for name in directories} == {
        name: [directory] for name, directory in directories.items()
    }
    assert read_texts("wikipedia") == ["one article"]
    assert read_texts("wikipedia_books") == ["one article", "a novel"]
    with pytest.raises(UserError, match="t5jax clean"):
        read_texts("c4_webtextlike", tmp_path / "en")


def test_mc4_and_wikipedia_from_tfds_and_in_seqio(tmp_path, vocabulary):
    texts = support.generate_documents(400)
    empty_fields = dict.fromkeys(("url", "timestamp", "content-length", "content-type"), "")
    pages = [{"text": text, **empty_fields} for text in texts]
    splits = {"de": pages[:300], "de-validation": pages[300:310], "ru-Latn": pages[310:340]}
    tfds_support.prepare_tfds_dataset(tmp_path, "c4/multilingual", splits)
    mixture = load_mixture("mc4_span_corruption", tfds_data_dir=tmp_path, language_alpha=1)
    assert get_mixing_fractions(mixture, "language") == pytest.approx(
        {"de": 10 / 11, "ru-Latn": 1 / 11}
    )
    assert [task.splits for task in mixture.tasks] == [["train", "validation"], ["train"]]
    holdout = base.iterate_records(mixture.tasks[0].source, "validation")
    assert [record["text"] for record in holdout] == texts[300:310]

    articles = [{"title": "", "text": text} for text in texts]
    tfds_support.prepare_tfds_dataset(tmp_path, "wikipedia/20190301.en", {"train": articles})
    train, validation = (
        [
            record["text"]
            for record in read_records("wikipedia_span_corruption", split, tfds_data_dir=tmp_path)
        ]
        for split in Corpus.splits
    )
    assert validation
    assert sorted(train + validation) == sorted(texts)

    tasks.register(DataConfig(tfds_data_dir=str(tmp_path), language_alpha=1))
    import seqio

    seqio_mixture = seqio.get_mixture_or_task("mc4_span_corruption")
    assert [seqio_mixture.get_rate(task) for task in seqio_mixture.tasks] == [300, 30]


def test_vocabulary_sample_matches_mixing_fractions():
    large, small = (
        base.spool_records([{"text": word * 10}] * count) for word, count in (("a", 990), ("b", 10))
    )
    counts = Counter("".join(sample_mixture_sentences([(large, 0.75), (small, 0.25)])))
    assert normalize_rates(counts) == pytest.approx({"a": 0.75, "b": 0.25}, abs=0.002)


def test_small_multilingual_vocabulary_covers_all_scripts(run_cli, crawl, tmp_path):
    chinese = ["".join(chr(0x4E00 + (n * k) % 900) for k in range(40)) for n in range(50)]
    write_files(crawl, {"c4-zh.tfrecord-00000-of-00001.json.gz": encode_shard(chinese)})
    output = run_cli("vocab", "--input", crawl, "--output", tmp_path / "v.model", "--size", 400)
    assert f"iw {1 / (1000**0.3 + 100**0.3 + 50**0.3 + 1):.2%}" in output.err
    vocabulary = Vocabulary.load(str(tmp_path / "v.model"))
    texts = [*chinese, "שלום עולם"]
    assert [vocabulary.decode(ids) for ids in vocabulary.encode(texts)] == texts
    assert not any(UNK_ID in ids for ids in vocabulary.encode(texts))

    def train_vocabulary_in_run(alpha):
        settings = {"Data.task": "mc4", "Data.data_dir": str(crawl), "Data.language_alpha": alpha}
        settings |= {"Tokenizer.train_size": 400, "Data.lengths": {"inputs": 32}}
        return build_test_pipeline(settings).vocabulary

    assert train_vocabulary_in_run(0.3).digest == vocabulary.digest
    hebrew_lengths = [
        len(trained.encode(texts[-1:])[0]) for trained in (vocabulary, train_vocabulary_in_run(1))
    ]
    assert hebrew_lengths[0] < hebrew_lengths[1]


@pytest.mark.slow
def test_run_on_101_languages_logs_each_and_resumes_bitwise_identically(
    run_cli, make_tiny_flags, tmp_path
):
    codes = [code for code in mc4.LANGUAGES if "-" not in code]
    assert len(codes) == 101
    for number, code in enumerate(codes):
        texts = {
            "train": support.generate_documents(5 + number, number),
            "dev": ["the old bay sees a fog"],
        }
        write_files(
            tmp_path, {f"{split}/{code}.txt": "\n".join(lines) for split, lines in texts.items()}
        )
    files = {
        "TRAIN_FILES": tmp_path / "train" / "{language}.txt",
        "VALIDATION_FILES": tmp_path / "dev" / "{language}.txt",
    }
    log_output = run_cli(
        "train", *make_tiny_flags(**files, MODEL_DIR=tmp_path / "uninterrupted", TRAIN_STEPS=20)
    ).err
    assert all(f"Task files_{code}: " in log_output for code in codes)
    assert all(
        f"eval/files_{code}/loss" in support.read_metrics(tmp_path / "uninterrupted")[-1]
        for code in codes
    )
    for steps in (8, 20):
        run_cli("train", *make_tiny_flags(**files, TRAIN_STEPS=steps))
    support.assert_checkpoints_identical(tmp_path / "uninterrupted", tmp_path / "run")


def test_task_list_has_one_line_for_all_languages(run_cli):
    lines = run_cli("tasks").out.splitlines()
    assert len(lines) < 100
    assert [line.split()[-1] for line in lines if line.startswith("pawsx_<language>")] == ["zh"]


def test_decompression_bomb_is_rejected_during_size_estimation(tmp_path):
    write_files(tmp_path, {"en.jsonl.gz": gzip.compress(b"\n" * (8 << 20)) * 40})
    with pytest.raises(UserError, match="compression ratio exceeds 100"):
        load_mixture(train_files=tmp_path / "{language}.jsonl.gz")
