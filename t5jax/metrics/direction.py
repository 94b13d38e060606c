"""Inference of whether higher or lower is better from a metric's name."""

import re

_LOWER_IS_BETTER_WORDS = {
    "loss",
    "nll",
    "perplexity",
    "ppl",
    "error",
    "edit",
    "distance",
    "wer",
    "cer",
    "mse",
    "mae",
}
_QUALITY_PATTERN = re.compile(
    r"acc|f1|^em$|match|bleu|chrf|rouge|corr|pearson|spearman|auc|precision|recall"
)


def get_metric_sign(name: str) -> int:
    """Returns 1 if higher values of the metric `name` are better, and otherwise -1."""
    return 1 if _LOWER_IS_BETTER_WORDS.isdisjoint(_split_metric_name(name)) else -1


def is_quality_metric(name: str) -> bool:
    """Whether `name` is a standard higher-is-better metric, such as accuracy or BLEU."""
    return get_metric_sign(name) > 0 and any(map(_QUALITY_PATTERN.search, _split_metric_name(name)))


def _split_metric_name(name: str) -> list[str]:
    """Returns the lowercase words of `name`, without a `task/` prefix."""
    return re.split(r"[\W_]+", name.rpartition("/")[2].lower())
