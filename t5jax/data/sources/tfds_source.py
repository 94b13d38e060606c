"""Prepared TensorFlow Datasets as a source."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from t5jax.data.examples import Record
from t5jax.data.seqio import tf_runtime
from t5jax.data.sources.base import CountedShard, CountedSource, MissingSplitError, Shard
from t5jax.errors import UserError, wrap_error

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TfdsSource(CountedSource):
    """A TFDS data set in TFRecord format.

    Attributes:
        tfds_split_names: maps each t5jax split name to the TFDS split name.
        missing_data_message: the advice in the error if the data is not prepared. None lets TFDS
            download and prepare it, which is only for small data sets.
    """

    name: str
    data_dir: str | None
    tfds_split_names: Mapping[str, str]
    missing_data_message: str | None = None

    @property
    def splits(self) -> Sequence[str]:
        prepared_splits = (
            () if isinstance(self._builder, MissingSplitError) else self._builder.info.splits
        )
        return [
            split
            for split, tfds_split in self.tfds_split_names.items()
            if tfds_split in prepared_splits
        ]

    def get_shards(self, split: str) -> Sequence[Shard]:
        if split not in self.tfds_split_names:
            raise MissingSplitError(f"{self.name} has no split {split}.", is_by_design=True)
        if isinstance(self._builder, MissingSplitError):
            raise self._builder
        if split not in self.splits:
            raise MissingSplitError(
                f"{self.name} has no split {split}, only {', '.join(self.splits)}."
            )
        info = self._builder.info.splits[self.tfds_split_names[split]]
        return [
            CountedShard(
                os.path.basename(instruction.filename),
                info.num_bytes * instruction.take // info.num_examples,
                instruction.take,
                functools.partial(_read_serialized_records, instruction.filename),
                self._parse_record,
            )
            for instruction in (info.file_instructions if info.num_examples else ())
        ]

    def _parse_record(self, serialized: bytes) -> Record:
        return convert_to_python(self._builder.info.features.deserialize_example_np(serialized))

    @functools.cached_property
    def _builder(self) -> Any:
        """The TFDS builder, or the error if there is none, so that a download is tried once."""
        tf_runtime.initialize_tensorflow()
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import read_only_builder

        data_dir = self.data_dir and os.path.expanduser(self.data_dir)
        try:
            builder = read_only_builder.builder_from_files(self.name, data_dir=data_dir)
        except tfds.core.DatasetNotFoundError:
            try:
                builder = self._download_and_prepare(data_dir)
            except MissingSplitError as error:
                return error
        if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
            raise UserError(f"{builder.data_dir} is not TFRecord. Prepare it in that format.")
        return builder

    def _download_and_prepare(self, data_dir: str | None) -> Any:
        import tensorflow_datasets as tfds

        not_prepared_message = (
            f"{self.name} is not prepared in {data_dir or 'the TFDS data directory'}"
        )
        if self.missing_data_message:
            raise MissingSplitError(f"{not_prepared_message}. {self.missing_data_message}")
        log.info("%s; downloading it.", not_prepared_message)
        try:
            builder = tfds.builder(self.name.partition(":")[0], data_dir=data_dir)
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
        except Exception as error:  # TFDS propagates whatever its HTTP client or a builder raises.
            raise MissingSplitError(
                f"{not_prepared_message}, and downloading it failed ({type(error).__name__}). "
                "Give the directory of its official files as DATA_DIR (--data-dir)."
            ) from error
        return builder


def convert_to_python(value: Any) -> Any:
    """Converts nested NumPy values to JSON types: dictionaries, lists, strings and numbers."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: convert_to_python(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert_to_python(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _read_serialized_records(filename: str, skip_count: int) -> Iterator[bytes]:
    import tensorflow as tf

    try:
        for records in tf.data.TFRecordDataset(filename).skip(skip_count).batch(1024):
            yield from records.numpy()
    except tf.errors.OpError as error:
        raise wrap_error(error, f"{filename} cannot be read") from error
