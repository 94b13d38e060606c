"""Finds training records that are also validation examples."""

import array
import bisect
import functools
import logging
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from t5jax.data.examples import Record
from t5jax.data.sources import base
from t5jax.data.sources.base import Source
from t5jax.errors import UserError

log = logging.getLogger(__name__)

MAX_SCANNED_BYTES = 64 << 20
"""How much of a corpus is read before training, to count its overlap with the validation data."""

_BUCKET_COUNT = 1 << 22

type _Key = str | tuple[str, ...]


def is_holdout_text(text: str, modulus: int = 100) -> bool:
    """Returns whether `text` is among the 1 in `modulus` documents held out for validation.

    The result depends only on the text, so all copies of a document are in the same split.
    """
    return zlib.crc32(text.encode()) % modulus == 0


class _HashSet:
    """A set of keys that stores only their 64-bit hashes, in 8 bytes each.

    A table of occupied buckets answers most lookups without a binary search.
    """

    def __init__(self, keys: Iterable[_Key]):
        self._hashes = array.array("q", map(hash, keys))
        hashes = np.frombuffer(self._hashes, np.int64)
        hashes.sort()  # Also sorts `self._hashes`, whose buffer it shares.
        occupied = np.zeros(_BUCKET_COUNT, bool)
        occupied[hashes % _BUCKET_COUNT] = True
        self._occupied = occupied.tobytes()

    def __contains__(self, key: _Key) -> bool:
        value = hash(key)
        if not self._occupied[value % _BUCKET_COUNT]:
            return False
        return self._hashes[bisect.bisect_right(self._hashes, value) - 1] == value


class ValidationIndex:
    """The validation examples of a whole mixture.

    All sources are added first. They are read at the first lookup.
    """

    def __init__(self) -> None:
        self._sources: list[tuple[Source, bool]] = []
        self._holdout_corpora: list[Source] = []
        self._checksum = 0

    def add_source(self, validation_source: Source, is_parallel: bool = False) -> None:
        """Adds a source with validation files. A parallel pair counts in both directions."""
        self._sources.append((validation_source, is_parallel))

    def add_holdout_corpus(self, corpus: Source) -> None:
        """Adds a corpus whose validation split is chosen by `is_holdout_text`."""
        self._holdout_corpora.append(corpus)

    def applies_to(self, has_validation_files: bool) -> bool:
        """Returns whether a corpus can contain validation examples besides its own holdout."""
        return bool(self._sources or (has_validation_files and self._holdout_corpora))

    def get_checksum(self) -> int:
        """Returns a checksum of the validation texts that, unlike `hash`, all processes share."""
        _ = self.keys  # Reading the keys computes the checksum.
        return self._checksum

    def has_holdout_document(self, text: str) -> bool:
        """Returns whether `text` is in the holdout split of a corpus.

        If the corpora are too large to scan, any text that passes `is_holdout_text` counts.
        """
        if not (self._holdout_corpora and is_holdout_text(text)):
            return False
        return self._holdout_texts is None or text in self._holdout_texts

    def filter_pairs(self, task_name: str, records: Iterable[Record]) -> Iterable[Record]:
        """Drops validation pairs from `records`, and pairs whose input is a validation document."""
        return self._drop_pairs(task_name, records) if self._sources else records

    @functools.cached_property
    def keys(self) -> _HashSet:
        """Contains each validation document, and both sides of each validation pair."""
        return _HashSet(self._read_keys())

    def _read_keys(self) -> Iterator[_Key]:
        for validation_source, is_parallel in self._sources:
            for record in base.iterate_records(validation_source, "validation"):
                for key in _get_keys(record, is_parallel):
                    if isinstance(key, str):
                        self._checksum += zlib.crc32(key.encode())
                    yield key

    def _drop_pairs(self, task_name: str, records: Iterable[Record]) -> Iterator[Record]:
        keys, row_count, dropped_count = self.keys, 0, 0
        for record in records:
            row_count += 1
            pair = _normalize_whitespace(record["input"]), _normalize_whitespace(record["target"])
            if pair in keys or (record["input"],) in keys:
                dropped_count += 1
            else:
                yield record
        _report_overlap(task_name, dropped_count, row_count, "rows")

    @functools.cached_property
    def _holdout_texts(self) -> _HashSet | None:
        corpora = self._holdout_corpora
        size = sum(shard.size for corpus in corpora for shard in corpus.get_shards("validation"))
        if size > MAX_SCANNED_BYTES:
            return None
        records = (
            record for corpus in corpora for record in base.iterate_records(corpus, "validation")
        )
        return _HashSet(record["text"].strip() for record in records)


class DocumentFilter:
    """Excludes holdout documents and validation examples from one corpus's training split.

    Attributes:
        overlap_id: identifies the documents that `index` removes; empty if there are none.
    """

    def __init__(self, index: ValidationIndex | None, has_validation_files: bool):
        self._index = index if index and index.applies_to(has_validation_files) else None
        self._has_validation_files = has_validation_files
        self._dropped_hashes: set[int] = set()
        self._is_counted = False
        self.overlap_id = ""

    @property
    def unreported_count(self) -> int:
        """The number of distinct documents dropped; 0 if `count_overlap` reported them all."""
        return 0 if self._is_counted else len(self._dropped_hashes)

    def should_keep(self, text: str) -> bool:
        """Returns whether the document `text` belongs in the training split."""
        if not self._has_validation_files and is_holdout_text(text):
            return False
        index = self._index
        if index is None:
            return True
        if text in index.keys:
            self._dropped_hashes.add(hash(text))
            return False
        return not (self._has_validation_files and index.has_holdout_document(text))

    def count_overlap(self, task_name: str, texts: Iterable[str], max_characters: int) -> None:
        """Logs the number of validation examples among `texts`, and sets `overlap_id`.

        Args:
            max_characters: the scan stops after this many characters.

        Raises:
            UserError: if every training document is a validation example.
        """
        if self._index is None:
            return
        character_count = document_count = dropped_count = checksum = 0
        for text in texts:
            character_count += len(text)
            if character_count > max_characters:
                # The rest may overlap too, so the id depends on all the validation data.
                self.overlap_id = f"{checksum:x}-{self._index.get_checksum():x}"
                log.info(
                    "%s: %s of the first %s training documents are also validation examples. They "
                    "are left out of training, as are any that follow.",
                    task_name,
                    f"{dropped_count:,}",
                    f"{document_count:,}",
                )
                return
            if self._has_validation_files or not is_holdout_text(text):
                document_count += 1
                if not self.should_keep(text):
                    dropped_count += 1
                    checksum = zlib.crc32(text.encode(), checksum)
        _report_overlap(task_name, dropped_count, document_count, "documents")
        self.overlap_id = f"{checksum:x}" if dropped_count else ""
        self._is_counted = True


def _report_overlap(task_name: str, dropped_count: int, total_count: int, unit: str) -> None:
    """Logs the count, or raises if no training record remains."""
    if dropped_count and dropped_count == total_count:
        raise UserError(
            f"All {total_count:,} training {unit} of {task_name} are also validation examples, so "
            "nothing is left to train on. Give validation files with other examples or, to overfit "
            "on purpose, name the same file for training and for validation."
        )
    if dropped_count:
        log.info(
            "%s: %s of %s training %s are also validation examples, and are left out of training.",
            task_name,
            f"{dropped_count:,}",
            f"{total_count:,}",
            unit,
        )


def _get_keys(record: Record, is_parallel: bool) -> Iterator[_Key]:
    """Yields the keys of a validation record: strings match documents, and tuples match pairs."""
    if "input" not in record:
        text = record["text"].strip()
        yield text
        yield (text,)
        return
    text = record["input"]
    for target in record.get("targets") or [record["target"]]:
        yield target
        yield _normalize_whitespace(text), _normalize_whitespace(target)
        if is_parallel:
            yield _normalize_whitespace(target), _normalize_whitespace(text)
    yield text


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())
