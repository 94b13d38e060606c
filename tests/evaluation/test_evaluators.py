"""Evaluators without a model: example selection and metric names."""

from collections import Counter

import pytest

from t5jax import tasks
from t5jax.data.config import DataConfig
from t5jax.data.examples import Lengths
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.data.seqio import tf_runtime
from t5jax.evaluation.evaluators import SupervisedEvaluator, create_evaluator
from t5jax.evaluation.sampling import sample_indices
from tests.task_support import load_task


def test_sample_preserves_class_proportions_of_sorted_and_periodic_files():
    indices = sample_indices(12_000, 600)
    assert Counter(index // 4000 for index in indices) == {0: 200, 1: 200, 2: 200}
    assert all(250 < count < 350 for count in Counter(index % 2 for index in indices).values())
    assert sample_indices(3, 5) == [0, 1, 2]


def test_limit_changes_the_examples_but_not_the_metric_names(tmp_path):
    rows = (f"text {n}\t{label}\n" for label in ("arts", "sport", "tech") for n in range(20))
    (path := tmp_path / "pairs.tsv").write_text("input\ttarget\n" + "".join(rows))
    config = DataConfig(validation_files=(str(path),), files_hold="pairs")
    (pairs_task,) = tasks.load_mixture(config, SpanCorruption()).tasks
    sampled = SupervisedEvaluator.from_task(pairs_task, "validation", 3, sample=True)
    assert [pair.targets for pair in sampled.pairs] == ["arts", "sport", "tech"]
    first = SupervisedEvaluator.from_task(pairs_task, "validation", 1)
    assert first.pairs == [("text 0", "arts")]
    for evaluator in (sampled, first):
        assert evaluator.get_metric_names() == ["accuracy", "macro_f1", "matthews"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("glue_stsb", ["pearson", "spearman"]), ("super_glue_multirc", ["f1", "em"])],
)
def test_metric_names_of_official_tasks(test_data_root, name, expected):
    evaluator = SupervisedEvaluator.from_task(
        load_task(name, data_dir=test_data_root / "data"), "validation", 4, sample=True
    )
    assert evaluator.get_metric_names() == expected
    if name == "super_glue_multirc":  # Its exact match needs all answers of a question.
        assert [record["idx"]["answer"] for record in evaluator.records] == [0, 1, 2, 3]


@pytest.mark.slow
def test_seqio_evaluator_samples_examples_and_reports_metric_names(vocabulary_file, vocabulary):
    tf_runtime.initialize_tensorflow()
    import seqio
    import tensorflow as tf

    from t5jax.data.seqio.task import SeqioTask

    def make_dataset(split, shuffle_files, seed=None):
        columns = {"inputs": ["q"] * 30, "targets": ["a"] * 10 + ["b"] * 10 + ["c"] * 10}
        return tf.data.Dataset.from_tensor_slices(columns)

    def make_evaluator(metric_fn):
        feature = seqio.Feature(seqio.SentencePieceVocabulary(str(vocabulary_file)))
        seqio_task = seqio.Task(
            "sorted",
            seqio.FunctionDataSource(make_dataset, ["validation"]),
            {"inputs": feature, "targets": feature},
            [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
            metric_fns=[metric_fn],
        )
        return create_evaluator(
            SeqioTask(seqio_task), "validation", vocabulary, Lengths(8, 8), 3, sample=True
        )

    evaluator = make_evaluator(lambda targets, predictions: {"hits": len(predictions), "text": "x"})
    assert [example["targets_pretokenized"] for example in evaluator.examples] == [b"a", b"b", b"c"]
    assert evaluator.get_metric_names() == ["hits"]
    assert (
        make_evaluator(lambda targets, scores: {"ratio": 1 / sum(scores)}).get_metric_names()
        is None
    )
