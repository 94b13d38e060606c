"""The `Usage` that a run stores with its model."""

import dataclasses

from t5jax.checkpoints.usage import Usage
from t5jax.config.schema import ResolvedConfig
from t5jax.data.config import DataConfig, Member
from t5jax.data.examples import DEFAULT_LENGTH
from t5jax.data.pipeline import DataPipeline
from t5jax.data.sources.schema import Schema

_PER_CALL_FIELDS = ("seed", "answers", "batch_size")  # `Decoding` fields that are not stored.


def describe_usage(config: ResolvedConfig, pipeline: DataPipeline) -> Usage:
    """Returns the `Usage` of the model that `config` trains on `pipeline`."""
    table = _select_table_config(config.data)
    return Usage(
        prefix=table.prefix,
        **dataclasses.asdict(_merge_schemas(pipeline) or _get_configured_schema(table)),
        input_length=pipeline.lengths.inputs,
        target_length=pipeline.lengths.targets,
        decoding={
            field: value
            for field, value in dataclasses.asdict(config.decoding).items()
            if value is not None and field not in _PER_CALL_FIELDS
            if (field, value) != ("max_length", DEFAULT_LENGTH)  # It would cap longer targets.
        },
        continues_text=config.pretraining.continues_text,
        needs_language=bool(pipeline.feature_converter.languages),
    )


def _select_table_config(data: DataConfig) -> DataConfig | Member:
    """Returns the table settings: those of `data`, or of its only supervised mixture member."""
    if data.task or (data.train_files and data.files_hold != "documents"):
        return data
    members = [member for member in (data.mixture or {}).values() if not member.documents]
    return members[0] if len(members) == 1 else data


def _merge_schemas(pipeline: DataPipeline) -> Schema | None:
    """Returns the schema of the training tables; None unless all have the same input columns."""
    schemas = [
        schema
        for task, _ in pipeline.mixture.task_fractions
        if (schema := task.source.get_schema())
    ]
    if len({schema.input_columns for schema in schemas}) != 1:
        return None
    labels = {label for schema in schemas for label in schema.labels}
    are_classifiers = all(schema.labels for schema in schemas)
    return dataclasses.replace(schemas[0], labels=tuple(sorted(labels)) if are_classifiers else ())


def _get_configured_schema(table: DataConfig | Member) -> Schema:
    inputs = table.input_column or ()
    return Schema(
        input_columns=inputs if isinstance(inputs, tuple) else (inputs,),
        target_column=table.target_column,
        prefix_column=table.prefix_column or None,
    )
