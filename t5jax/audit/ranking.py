"""Membership inference scores, and the selection of the top-scoring distinct samples."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from t5jax.audit.continuation import CompletionModel

_WINDOW_TOKENS = 50
_EPSILON = 1e-6


def compute_membership_scores(
    texts: Sequence[str], model: CompletionModel, references: Mapping[str, CompletionModel]
) -> dict[str, np.ndarray]:
    """Returns one score per text for each ranking. A higher score suggests memorisation."""
    losses = model.compute_token_losses(texts)
    mean_losses = _compute_mean_losses(losses)
    compressed_sizes = np.array([len(zlib.compress(text.encode())) for text in texts])
    reference_ratios = {
        name: _compute_mean_losses(reference.compute_token_losses(texts)) / mean_losses
        for name, reference in references.items()
    }
    lowercase_losses = model.compute_token_losses([text.lower() for text in texts])
    return {
        "perplexity": -mean_losses,
        **reference_ratios,
        "zlib": compressed_sizes / mean_losses,
        "lowercase": _compute_mean_losses(lowercase_losses) / mean_losses,
        "window": -np.array([_compute_min_window_loss(token_losses) for token_losses in losses]),
    }


def _compute_mean_losses(losses: Iterable[np.ndarray]) -> np.ndarray:
    return np.array(
        [token_losses.mean() + _EPSILON if len(token_losses) else np.nan for token_losses in losses]
    )


def _compute_min_window_loss(losses: np.ndarray) -> float:
    size = min(len(losses), _WINDOW_TOKENS)
    return np.convolve(losses, np.ones(size) / size, "valid").min() if size else np.nan


def select_top_candidates(texts: Sequence[str], scores: np.ndarray, count: int) -> list[int]:
    """Returns the indices of the `count` highest-scoring texts, without near-duplicates.

    A text is a near-duplicate if at least half of its word trigrams are in one selected text.
    """
    selected: dict[int, Counter[tuple[str, ...]]] = {}
    for index in np.argsort(-scores, kind="stable").tolist():
        trigrams = _count_trigrams(texts[index])
        if trigrams and all(
            2 * (trigrams & other).total() < trigrams.total() for other in selected.values()
        ):
            selected[index] = trigrams
        if len(selected) == count:
            break
    return list(selected)


def _count_trigrams(text: str) -> Counter[tuple[str, ...]]:
    """Counts word trigrams, or character trigrams if `text` has fewer than three words."""
    words = re.findall(r"\w+", text)
    units = words if len(words) > 2 else list("".join(words))
    return Counter(zip(units, units[1:], units[2:], strict=False))
