"""Loads the audited model and its training documents."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from t5jax import tasks
from t5jax.audit.continuation import CompletionModel
from t5jax.checkpoints import read_training_metadata
from t5jax.config.parsing import parse_config
from t5jax.config.resume import parse_stored_config
from t5jax.data.config import DataConfig
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.data.shuffle import blocks
from t5jax.data.sources import base, splits
from t5jax.data.sources.text_corpus import Corpus
from t5jax.errors import UserError
from t5jax.inference.loading import load_predictor, open_checkpoints
from t5jax.inference.placement import InferenceConfig

_PROMPT_DOCUMENT_COUNT = 10_000


@dataclasses.dataclass(frozen=True)
class DocumentSet:
    """A collection of documents, as (source, split) pairs."""

    source_splits: Sequence[tuple[base.Source, str]]

    @classmethod
    def from_files(cls, patterns: Sequence[str], text_field: str) -> "DocumentSet":
        """Returns the documents in the files that match `patterns`."""
        corpus = Corpus.from_paths(splits.find_split_files(patterns, "train"), text_field)
        return cls([(corpus, "train")])

    @classmethod
    def from_checkpoint(cls, name: str) -> "DocumentSet":
        """Returns the training corpora of checkpoint `name`. Raises `UserError` if it has none."""
        metadata = read_training_metadata(name)
        config = parse_stored_config(metadata).data if metadata else DataConfig()
        task_fractions = (
            tasks.load_mixture(config, SpanCorruption()).task_fractions if metadata else []
        )
        corpora = [task for task, _ in task_fractions if task.is_corpus]
        if not corpora:
            raise UserError(f"{name} does not record its pretraining data. Pass --train-files.")
        return cls([(task.source, config.train_split) for task in corpora])

    def iterate_documents(self) -> Iterator[str]:
        """Yields the text of every document."""
        for source, split in self.source_splits:
            for record in base.iterate_records(source, split):
                yield record["text"]

    def sample_documents(self) -> list[str]:
        """Returns up to `_PROMPT_DOCUMENT_COUNT` documents, from shuffled blocks of all shards."""
        shards = [
            shard for source, split in self.source_splits for shard in source.get_shards(split)
        ]
        records = (record for _, block in blocks.read_blocks(shards, (0,)) for record in block)
        return [record["text"] for record in itertools.islice(records, _PROMPT_DOCUMENT_COUNT)]


def load_completion_model(
    name: str, vocabulary: str | None, language: str | None
) -> CompletionModel:
    """Loads checkpoint `name`. One without training metadata is assumed to infill, as T5 does."""
    predictor = load_predictor(open_checkpoints([name]), vocabulary, InferenceConfig())
    metadata = read_training_metadata(name)
    config = parse_stored_config(metadata) if metadata else parse_config({})
    predictor.set_languages(language, None)
    data, infill_prefix = config.data, config.pretraining.infill_prefix
    task_names = [data.task or "", *(data.mixture or ())]
    uses_document_files = not data.task and data.files_hold == "documents"
    is_denoising = uses_document_files or any(
        "span_corruption" in task_name for task_name in task_names
    )
    is_denoising &= not predictor.usage.continues_text
    is_infilling = is_denoising and infill_prefix is not None
    predictor.prefix = (infill_prefix or "") if is_infilling else ""
    input_length = metadata.data_order.lengths.inputs if metadata else predictor.max_input_length
    return CompletionModel(predictor, is_infilling, context_length=max(1, input_length - 2))
