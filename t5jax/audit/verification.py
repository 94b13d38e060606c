"""Finds the token sequences that candidates have in common with the training documents."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from t5jax.vocabulary import Ids, Vocabulary

_DOCUMENT_BATCH_SIZE = 256
_HASH_BASE = 0x9E3779B97F4A7C15
_FILTER_BITS = 24


class Match(NamedTuple):
    """A candidate's longest run of tokens whose windows are all in the corpus.

    `document_count` is the number of documents that contain the rarest of those windows.
    """

    start: int
    end: int
    document_count: int


def find_matches(
    candidates: Sequence[Ids], documents: Iterable[str], vocabulary: Vocabulary, window_length: int
) -> tuple[list[Match | None], int]:
    """Searches `documents` for every window of `window_length` tokens in `candidates`.

    The documents are read once, in batches.

    Returns:
        Each candidate's longest match or None, and the number of documents.
    """
    candidate_windows = [_list_windows(ids, window_length) for ids in candidates]
    counts = dict.fromkeys(itertools.chain(*candidate_windows), 0)
    hash_filter = np.zeros(1 << _FILTER_BITS, bool)
    for ids in candidates:
        hash_filter[_hash_windows(ids, window_length)] = True
    document_count, documents = 0, iter(documents)
    while batch := list(itertools.islice(documents, _DOCUMENT_BATCH_SIZE)):
        document_count += len(batch)
        encoded = vocabulary.encode_plain(batch)
        ids = np.concatenate(encoded)
        ends = np.cumsum([len(document_ids) for document_ids in encoded])
        starts = np.flatnonzero(hash_filter[_hash_windows(ids, window_length)])
        document_indices = np.searchsorted(ends, starts, side="right")
        occurrences = {
            (document_index, ids[start : start + window_length].tobytes())
            for start, document_index in zip(
                starts.tolist(), document_indices.tolist(), strict=True
            )
            if start + window_length <= ends[document_index]
        }
        for _, key in occurrences:
            if key in counts:
                counts[key] += 1
    matches = [
        _find_longest_match([counts[key] for key in keys], window_length)
        for keys in candidate_windows
    ]
    return matches, document_count


def _list_windows(ids: Ids, window_length: int) -> list[bytes]:
    if len(ids) < window_length:
        return []
    return [row.tobytes() for row in sliding_window_view(ids, window_length)]


def _hash_windows(ids: Ids, window_length: int) -> NDArray[np.uint64]:
    """Returns a polynomial hash of each window, computed from prefix sums in linear time."""
    powers, inverses = (
        np.full(len(ids), base, np.uint64).cumprod()
        for base in (_HASH_BASE, pow(_HASH_BASE, -1, 1 << 64))
    )
    sums = np.pad((ids.astype(np.uint64) * powers).cumsum(), (1, 0))
    window_count = max(0, len(ids) + 1 - window_length)
    hashes = (sums[window_length:] - sums[:-window_length]) * inverses[:window_count]
    return hashes * np.uint64(_HASH_BASE) >> np.uint64(64 - _FILTER_BITS)


def _find_longest_match(counts: Sequence[int], window_length: int) -> Match | None:
    """Returns the longest run of windows with a positive document count, or None."""
    groups = itertools.groupby(range(len(counts)), lambda index: counts[index] > 0)
    runs = [list(indices) for is_in_corpus, indices in groups if is_in_corpus]
    if not runs:
        return None
    run = max(runs, key=len)
    return Match(run[0], run[-1] + window_length, min(counts[index] for index in run))
