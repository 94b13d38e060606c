"""Each metric on small examples with known values."""

import math

import pytest
from pytest import approx

from t5jax.metrics import bleu_rouge, direction, labels, question_answering
from t5jax.tasks import pronouns


def test_invalid_predictions_count_as_incorrect():
    assert labels.compute_binary_f1([1, 1, 0, 0], [1, -1, -1, 0]) == approx(50)
    assert labels.compute_macro_f1([0, 1, 2, 2], [0, -1, 2, 2], class_count=3) == approx(200 / 3)
    assert labels.compute_matthews_correlation([1, 1, 0, 0], [1, -1, 0, 0]) == approx(
        100 * 6 / math.sqrt(10 * 8)
    )
    assert labels.compute_matthews_correlation([1, 1, 0], [1, 1, 1]) == 0


def test_correlations():
    assert [labels.parse_float(text) for text in ("2.6", "nan", "inf", "high")] == [2.6, -1, -1, -1]
    correlations = labels.compute_correlations([1, 2, 2, 4], [1, 2, 3, 10])
    assert correlations == approx(
        {"pearson": 100 * 15 / math.sqrt(4.75 * 50), "spearman": 100 * math.sqrt(0.9)}
    )
    assert labels.compute_correlations([1, 2], [3, 3]) == {"pearson": 0, "spearman": 0}


def test_squad_uses_the_best_reference():
    assert question_answering.compute_squad_metrics([["The red cup"]], ["cup!"]) == approx(
        {"em": 0, "f1": 200 / 3}
    )
    assert question_answering.compute_squad_metrics([["a hat", "The red cup"]], ["Red cup."]) == {
        "em": 100,
        "f1": 100,
    }
    assert question_answering.compute_squad_metrics([["the"]], [""]) == {"em": 100, "f1": 0}


def test_bleu_uses_the_international_tokenizer():
    assert bleu_rouge.compute_bleu(["a b c d e «f»"], ["a b c d e « f »"]) == approx(100)
    assert bleu_rouge.compute_bleu(["a b c d e f"], ["a b c d"]) == approx(
        100 * math.exp(1 - 6 / 4)
    )


def test_rouge_splits_at_punctuation_only_without_t5_sentence_separators():
    expected = approx({"rouge1": 100, "rouge2": 200 / 3, "rougeLsum": 100})
    for prediction in ("c d . a b .", "c d\na b", "Cc dd. Aa bb."):
        gold = "aa bb . cc dd ." if "Cc" in prediction else "a b . c d ."
        assert bleu_rouge.compute_rouge([gold], [prediction]) == expected
    assert bleu_rouge.compute_rouge(["aa bb cc dd ."], ["Cc dd. Aa bb ."])["rougeLsum"] == approx(
        50
    )


@pytest.mark.parametrize(
    ("prediction", "candidate", "expected"),
    [("the red cup", "The cup", 1), ("Bob's hat", "Bob", 0), ("a hat", "cup", 0), ("", "cup", -1)],
)
def test_wsc_scoring(prediction, candidate, expected):
    assert pronouns.match_referent(prediction, candidate) == expected


def test_pronouns_are_marked():
    row = {"text": 'for him," he said', "span1_text": "Al", "span2_text": "him", "span2_index": 2}
    assert pronouns.create_wsc_pair(row).inputs == 'wsc: for *him* ," he said'
    row = {
        "sentence1": "The cat chased the bird. It was hungry.",
        "sentence2": "The cat was hungry.",
    }
    assert pronouns.create_wnli_pair(row) == (
        "wsc: The cat chased the bird. *It* was hungry.",
        "The cat",
    )


@pytest.mark.parametrize(
    ("name", "sign", "is_quality"),
    [
        ("eval/loss_task/sequence_accuracy", 1, True),
        ("rougeLsum", 1, True),
        ("sum_edit", -1, False),
        ("z_loss", -1, False),
        ("match_error_rate", -1, False),
        ("mean_len", 1, False),
    ],
)
def test_metric_direction_is_inferred_from_its_name(name, sign, is_quality):
    assert (direction.get_metric_sign(name), direction.is_quality_metric(name)) == (
        sign,
        is_quality,
    )
