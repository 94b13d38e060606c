"""Truncates a corpus to its first tokens, so that a run repeats them for several epochs."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence

from t5jax.data.examples import Record
from t5jax.data.sources.base import Shard, Source, iterate_records, spool_records
from t5jax.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_ENCODE_BATCH_SIZE = 256


@dataclasses.dataclass(frozen=True, eq=False)
class TokenCap:
    """The first `max_tokens` tokens of `split`, in file order, independent of the seed.

    They are counted once per process and cached in a scratch file. Each epoch reshuffles them.
    """

    split: str
    max_tokens: int
    _shards_by_vocabulary: dict[str, Sequence[Shard]] = dataclasses.field(
        default_factory=dict, init=False
    )

    def get_shards(self, source: Source, vocabulary: Vocabulary) -> Sequence[Shard]:
        """Returns the shards of the truncated `source`, with tokens counted in `vocabulary`."""
        if vocabulary.digest not in self._shards_by_vocabulary:
            self._shards_by_vocabulary[vocabulary.digest] = spool_records(
                self._iterate_truncated_records(source, vocabulary)
            )
        return self._shards_by_vocabulary[vocabulary.digest]

    def _iterate_truncated_records(
        self, source: Source, vocabulary: Vocabulary
    ) -> Iterator[Record]:
        remaining_tokens, documents = self.max_tokens, iterate_records(source, self.split)
        while batch := list(itertools.islice(documents, _ENCODE_BATCH_SIZE)):
            encoded = vocabulary.encode_plain([record["text"] for record in batch])
            for record, ids in zip(batch, encoded, strict=True):
                if len(ids) >= remaining_tokens:
                    yield {**record, "text": vocabulary.decode(ids[:remaining_tokens])}
                    return
                remaining_tokens -= len(ids)
                yield record
        log.warning(
            "CORPUS_TOKENS is %s, but the corpus has only %s; all of it is used.",
            f"{self.max_tokens:,}",
            f"{self.max_tokens - remaining_tokens:,}",
        )
