"""Mixtures that are defined in gin, and the token cap on a corpus."""

import dataclasses
import itertools
import json
from collections import Counter

import pytest

from t5jax import tasks
from t5jax.config import gin_parser
from t5jax.config.parsing import parse_config
from t5jax.data.config import DataConfig
from t5jax.data.examples import Lengths
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.data.sources import base
from t5jax.data.task import ReadOptions, RecordTask
from t5jax.errors import UserError
from t5jax.settings import validate_config
from tests import support
from tests.task_support import (
    get_mixing_fractions,
    load_mixture,
    load_task,
    normalize_rates,
    write_files,
)

SIZES = {"wmt_en_de": 4_500_000, "wmt_en_fr": 40_000_000, "wmt_en_ro": 610_000, "squad": 87_599}


@pytest.fixture
def get_builtin_rates(monkeypatch, tmp_path):
    """Returns a built-in mixture's rates relative to CoLA's, with 1,000 examples per small task."""
    monkeypatch.setattr(RecordTask, "count_records", lambda self, split: SIZES.get(self.name, 1000))

    def get_rates(name, *bindings):
        gin_settings = gin_parser.read_settings(
            [f"gin/mixtures/{name}.gin"], [f"DATA_DIR={tmp_path}", *bindings]
        )
        fractions = get_mixing_fractions(
            tasks.load_mixture(parse_config(gin_settings).data, SpanCorruption())
        )
        return {name: fraction / fractions["glue_cola"] for name, fraction in fractions.items()}

    return get_rates


def test_builtin_mixtures_match_the_paper(get_builtin_rates):
    names = "c4_span_corruption", "wmt_en_fr", "wmt_en_ro", "squad", "glue_rte", "super_glue_rte"

    def get_approximate_rates(*args):
        rates = get_builtin_rates(*args)
        return pytest.approx([rates[name] for name in names])

    assert len(get_builtin_rates("equal")) == 1 + 8 + 8 + 5
    assert get_approximate_rates("equal") == [1] * 6
    assert get_approximate_rates("multi_task") == [524.288, 524.288, 524.288, 87.599, 0.5, 0.5]
    expected_rates = [65.536] * 4 + [0.5, 0.5]
    assert get_approximate_rates("multi_task", "Data.mixing_limit=65536") == expected_rates
    roots = [size**0.25 for size in (2097.152, 2097.152, 610, 87.599)]
    assert get_approximate_rates("temperature", "Data.mixing_temperature=4") == [*roots, 0.5, 0.5]
    corpus_rates = {"small": 710, "base": 2620, "large": 8660, "3b": 33500, "11b": 133000}
    for size, rate in corpus_rates.items():
        assert get_approximate_rates(f"final_{size}") == [rate, 1000, 610, 87.599, 0.5, 0.5]


def test_leave_out_excludes_a_group_or_the_corpus(get_builtin_rates, corpus):
    all_rates = get_builtin_rates("multi_task")
    remaining_rates = get_builtin_rates("multi_task", "LEAVE_OUT=super_glue")
    assert {*remaining_rates} == {name for name in all_rates if not name.startswith("super_glue")}
    assert remaining_rates["glue_rte"] == pytest.approx(1)
    assert {*all_rates} - {*get_builtin_rates("multi_task", "LEAVE_OUT=glue_qqp")} == {"glue_qqp"}
    assert {*all_rates} - {*get_builtin_rates("supervised_only")} == {"c4_span_corruption"}
    assert get_builtin_rates("multi_task", f"TRAIN_FILES={corpus}")["files"] == pytest.approx(
        524.288
    )


@pytest.fixture
def members(tmp_path, corpus):
    write_files(tmp_path, {"pairs.csv": "input,target\n" + "the fog,bay\n" * 30})
    write_files(tmp_path, {"RTE/train.tsv": "sentence1\tsentence2\tlabel\na\tb\tentailment\n"})
    pairs = str(tmp_path / "pairs.csv")
    return {
        "text": {"documents": str(corpus), "rate": 6},
        "copy": {"pairs": pairs, "validation_files": pairs, "prefix": "say:", "rate": 3},
        "glue_rte": {"data_dir": str(tmp_path)},
    }


@pytest.fixture
def flags(make_tiny_flags, members):
    lengths = {"inputs": 32, "targets": 8}
    return make_tiny_flags(
        TRAIN_FILES=None, MIXTURE=members, EVALUATOR_NUM_EXAMPLES=0, TASK_FEATURE_LENGTHS=lengths
    )


def test_gin_mixes_user_files_with_a_builtin_task(run_cli, flags):
    lines = run_cli("preview", *flags, "--json", "-n", 500).out.splitlines()
    starts = Counter(json.loads(line)["inputs_text"][:4] for line in lines)
    assert (starts["say:"], starts["rte "]) == pytest.approx((150, 50), rel=0.25)


@pytest.mark.slow
def test_mixture_run_is_reproduced_and_resumed_from_its_saved_config(run_cli, flags, tmp_path):
    assert "Task text: 60.00%" in run_cli("train", *flags).err
    logged = support.read_metrics(tmp_path / "run")[-1]
    assert {"eval/text/loss", "eval/copy/loss"} <= logged.keys()
    rerun_flags = [
        "--gin_file",
        tmp_path / "run" / "config.gin",
        f"--gin.MODEL_DIR={tmp_path / 'rerun'}",
    ]
    run_cli("train", *rerun_flags, "--gin.TRAIN_STEPS=2")
    run_cli("train", f"--gin.MODEL_DIR={tmp_path / 'rerun'}", "--gin.TRAIN_STEPS=6")
    support.assert_checkpoints_identical(tmp_path / "run", tmp_path / "rerun")


def test_corpus_examples_sets_the_corpus_size(members):
    mixture = load_mixture(mixture=members, mixing="proportional", corpus_examples=69)
    assert get_mixing_fractions(mixture) == pytest.approx(
        {"text": 0.69, "copy": 0.3, "glue_rte": 0.01}
    )
    with pytest.raises(UserError, match=r"Data\.corpus_examples"):
        load_mixture(mixture=members, mixing="proportional")


def test_domain_preserving_gin_file_adds_mc4(tmp_path):
    line_counts = {"de": 1024, "sw": 1}
    write_files(
        tmp_path,
        {
            f"mc4/c4-{code}.0.json": '{"text": "the old red fog"}\n' * line_count
            for code, line_count in line_counts.items()
        },
    )
    names = ["gin/recipes/xtreme/xquad.gin", "gin/mixtures/domain_preserving.gin"]
    gin_settings = gin_parser.read_settings(names, [f"DATA_DIR={tmp_path}"])
    config = parse_config(gin_settings)
    mixture = tasks.load_mixture(config.data, config.span_corruption)
    rates = {"mt5_squad": 100, "mc4_span_corruption_de": 2 / 3, "mc4_span_corruption_sw": 1 / 3}
    assert get_mixing_fractions(mixture) == pytest.approx(normalize_rates(rates))
    german_task = mixture.task_fractions[1][0]
    assert german_task.splits == ["train"]
    assert not german_task.objective.sentinels_in_targets


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"mixture": {"a": {"document": "x"}}}, "a in MIXTURE.*Did you mean documents"),
        ({"mixture": {"squad": -1}}, "squad in MIXTURE: rate cannot be -1"),
        ({"mixture": {"a": {"documents": "x", "pairs": "y"}}}, "only one of"),
        ({"mixture": {"squad": {"prefix": "x"}}}, "only with pairs"),
        ({"mixture": ["sqad"]}, "Did you mean squad"),
        ({"mixture": ["glue", "glue_cola"]}, "glue_cola is in the mixture twice"),
        ({"mixture": ["squad"], "name": "squad"}, "squad is in the mixture twice"),
        ({"mixture": ["squad", "glue"], "leave_out": "gleu"}, "Did you mean glue"),
        ({"name": "squad", "corpus_tokens": 5}, "squad has none"),
        ({"name": "glue", "mixing_temperature": 2}, "mixing_temperature = 2.0 applies only to"),
        ({"name": "glue", "mixing": "equal", "mixing_limit": 9}, "mixing_limit = 9 applies only"),
        ({"name": "glue", "corpus_examples": 9}, "corpus_examples = 9 applies only to"),
        ({"name": "glue", "mixing": "proportional", "corpus_examples": 9}, "has no corpus"),
        ({"name": "squad", "mixing": "proportional"}, "only squad is trained on"),
    ],
)
def test_invalid_mixture_raises_user_error(config, message):
    with pytest.raises(UserError, match=message):
        load_mixture(**config)


def test_capped_corpus_repeats_its_first_tokens_with_new_noise(corpus, vocabulary):
    full_task = load_task(None, train_files=corpus)
    capped_task = load_task(None, train_files=corpus, corpus_tokens=3000)
    texts = [record["text"] for record in base.iterate_records(full_task.source, "train")]
    expected_counts = Counter(list(itertools.chain(*vocabulary.encode(texts)))[:3000])
    special_ids = {1, *vocabulary.sentinel_ids.tolist()}

    read_options = ReadOptions("train", vocabulary, Lengths(32, 8), epoch_count=2)
    epochs = [[], []]
    for example, position in capped_task.iterate_examples(read_options):
        epochs[position[0]].append(tuple(token for ids in example for token in ids.tolist()))
    other_seed = capped_task.iterate_examples(
        dataclasses.replace(read_options, seed=1, epoch_count=1)
    )
    epochs.append(
        [[token for ids in example for token in ids.tolist()] for example, _ in other_seed]
    )
    for examples in epochs:
        assert (
            Counter(token for ids in examples for token in ids if token not in special_ids)
            == expected_counts
        )
    assert set(epochs[0]).isdisjoint(epochs[1])

    validation = dataclasses.replace(read_options, split="validation")
    assert len(list(capped_task.iterate_examples(validation))) == len(
        list(full_task.iterate_examples(validation))
    )
    assert capped_task.get_fingerprint("train") != full_task.get_fingerprint("train")


@pytest.mark.parametrize(
    "settings",
    [
        {"train_files": "."},
        {"train_files": "*.en", "validation_files": "../data/dev.en"},
        {
            "train_files": "*.{language}",
            "mixture": {
                "dev": {
                    "parallel": "dev.{language}",
                    "validation_files": "dev.{language}",
                    "rate": 0,
                }
            },
        },
    ],
)
def test_validation_files_are_excluded_from_training(settings, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")
    names = ["train.en", "train.de", "dev.en", "dev.de"]
    for name in ["c4-train.0.txt", "c4-validation.0.txt"] if len(settings) == 1 else names:
        (tmp_path / "data" / name).write_text(f"{name}\n")
    mixture = tasks.load_mixture(validate_config(DataConfig, settings), SpanCorruption())
    texts = [
        record["text"]
        for task, _ in mixture.task_fractions
        for record in base.iterate_records(task.source, "train")
    ]
    assert texts
    assert all("train" in text for text in texts)
