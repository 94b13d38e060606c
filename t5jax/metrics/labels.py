"""Classification and correlation metrics of GLUE and SuperGLUE.

The class `INVALID` stands for a prediction that is not a valid label.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np

INVALID = -1


def compute_accuracy(gold: Sequence[object], predicted: Sequence[object]) -> float:
    """Returns the percentage of `predicted` values that equal their `gold` value."""
    return 100 * float(
        np.mean([target == prediction for target, prediction in zip(gold, predicted, strict=True)])
    )


def compute_binary_f1(gold: Sequence[int], predicted: Sequence[int]) -> float:
    """Returns the F1 of class 1. An `INVALID` prediction counts as the incorrect class."""
    from sklearn.metrics import f1_score

    valid_predictions = [
        1 - target if prediction == INVALID else prediction
        for target, prediction in zip(gold, predicted, strict=True)
    ]
    return 100 * float(f1_score(gold, valid_predictions, zero_division=0))


def compute_macro_f1(gold: Sequence[int], predicted: Sequence[int], class_count: int) -> float:
    """Returns the mean F1 over the classes in `range(class_count)`."""
    from sklearn.metrics import f1_score

    labels = list(range(class_count))
    return 100 * float(f1_score(gold, predicted, labels=labels, average="macro", zero_division=0))


def compute_matthews_correlation(gold: Sequence[int], predicted: Sequence[int]) -> float:
    """Returns Matthews' correlation coefficient, or 0 if `gold` has a single class."""
    from sklearn.metrics import matthews_corrcoef

    return 100 * float(matthews_corrcoef(gold, predicted)) if len(set(gold)) > 1 else 0.0


def compute_group_exact_match(
    groups: Sequence[Hashable], gold: Sequence[int], predicted: Sequence[int]
) -> float:
    """Returns the percentage of groups in which every prediction is correct."""
    incorrect_groups = {
        group
        for group, target, prediction in zip(groups, gold, predicted, strict=True)
        if target != prediction
    }
    return 100 * (1 - len(incorrect_groups) / len(set(groups)))


def parse_float(text: str) -> float:
    """Returns the value of `text`, or `INVALID` if it is not a finite number."""
    try:
        number = float(text)
    except ValueError:
        return INVALID
    return number if math.isfinite(number) else INVALID


def compute_correlations(gold: Sequence[float], predicted: Sequence[float]) -> dict[str, float]:
    """Returns `pearson` and `spearman`. Both are 0 if either sequence is constant."""
    from scipy import stats

    if len(set(gold)) < 2 or len(set(predicted)) < 2:
        return {"pearson": 0.0, "spearman": 0.0}
    return {
        "pearson": 100 * float(stats.pearsonr(gold, predicted).statistic),
        "spearman": 100 * float(stats.spearmanr(gold, predicted).statistic),
    }
