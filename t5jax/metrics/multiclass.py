"""Metrics for the user's own labels and label sets, of which there may be very many.

They equal scikit-learn's, with `labels` set to those in the gold data. They are computed from
counts, because its confusion matrix takes memory that is quadratic in the number of labels.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence, Set
from statistics import fmean


def compute_label_metrics(
    gold: Sequence[Hashable], predicted: Sequence[Hashable]
) -> dict[str, float]:
    """Returns accuracy, macro F1 and Matthews' correlation, which is 0 where it is undefined."""
    gold_counts, predicted_counts = Counter(gold), Counter(predicted)
    correct_counts = Counter(
        target for target, prediction in zip(gold, predicted, strict=True) if target == prediction
    )

    def get_covariance(match_count: int, left: Counter[Hashable], right: Counter[Hashable]) -> int:
        return match_count * len(gold) - sum(count * right[label] for label, count in left.items())

    covariance = get_covariance(correct_counts.total(), gold_counts, predicted_counts)
    variances = (
        get_covariance(len(gold), counts, counts) for counts in (gold_counts, predicted_counts)
    )
    denominator = math.sqrt(math.prod(variances))
    return {
        "accuracy": 100 * correct_counts.total() / len(gold),
        "macro_f1": _compute_macro_f1(gold_counts, predicted_counts, correct_counts),
        "matthews": 100 * covariance / denominator if denominator else 0.0,
    }


def compute_label_set_metrics(
    gold: Sequence[Set[Hashable]], predicted: Sequence[Set[Hashable]]
) -> dict[str, float]:
    """Returns subset accuracy, micro F1 and macro F1."""
    pairs = list(zip(gold, predicted, strict=True))
    gold_counts = Counter(label for labels in gold for label in labels)
    predicted_counts = Counter(label for labels in predicted for label in labels)
    correct_counts = Counter(label for target, prediction in pairs for label in target & prediction)
    accuracy = 100 * fmean(target == prediction for target, prediction in pairs)
    if not gold_counts:  # F1 is undefined, and the only correct prediction is the empty set.
        return dict.fromkeys(("accuracy", "micro_f1", "macro_f1"), accuracy)
    return {
        "accuracy": accuracy,
        "micro_f1": 200 * correct_counts.total() / (gold_counts.total() + predicted_counts.total()),
        "macro_f1": _compute_macro_f1(gold_counts, predicted_counts, correct_counts),
    }


def _compute_macro_f1(
    gold_counts: Counter[Hashable],
    predicted_counts: Counter[Hashable],
    correct_counts: Counter[Hashable],
) -> float:
    return 200 * fmean(
        correct_counts[label] / (count + predicted_counts[label])
        for label, count in gold_counts.items()
    )
