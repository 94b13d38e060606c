"""Splits documents into sentences, and groups sentences into passages."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t5jax.vocabulary import Ids, Vocabulary


class Passage(NamedTuple):
    """A run of whole sentences of one text.

    Attributes:
        offsets: the token offset of the start of each sentence, and of the end of the last.
    """

    text_index: int
    offsets: list[int]


def split_sentences(text: str, language: str | None) -> list[str]:
    """Returns the sentences of `text`, whose concatenation is `text`; None means English."""
    import sentencex

    return sentencex.segment(language or "en", text)


def tokenize_passages(
    texts: Sequence[str], language: str | None, vocabulary: Vocabulary, length: int
) -> tuple[Ids, list[Passage]]:
    """Returns the concatenated tokens of `texts`, and their passages of up to `length` tokens.

    A sentence longer than `length` is split into several.
    """
    sentences_by_text = [split_sentences(text, language) for text in texts]
    encoded = vocabulary.encode_plain(list(itertools.chain.from_iterable(sentences_by_text)))
    sizes = map(len, encoded)
    passages, offset = [], 0
    for text_index, sentences in enumerate(sentences_by_text):
        offsets = [offset]
        for size in itertools.islice(sizes, len(sentences)):
            if size > length:
                offsets += range(offset + length, offset + size, length)
            if size:
                offset += size
                offsets.append(offset)
        start = 0
        while offsets[start] < offset:
            end = bisect.bisect_right(offsets, offsets[start] + length)
            passages.append(Passage(text_index, offsets[start:end]))
            start = end - 1
    return np.concatenate([np.empty(0, np.int32), *encoded]), passages
