"""Parses settings by `Group.field` key into the typed configuration."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pydantic.alias_generators import to_snake

from t5jax.config import aliases, gin_parser
from t5jax.config.schema import GROUPS, ExperimentConfig, SettingValues
from t5jax.errors import UserError
from t5jax.model import ModelConfig
from t5jax.settings import MissingSettingError, validate_config


def load_config(
    files: Sequence[str],
    bindings: Sequence[str] = (),
    search_paths: Sequence[str] = (),
    *,
    tfds_data_dir: str | None = None,
    cache_dirs: Sequence[str] = (),
) -> ExperimentConfig:
    """Parses gin files and `NAME=VALUE` bindings. Later ones override earlier ones.

    Args:
        search_paths: additional directories to search for `files` and their includes.
        tfds_data_dir: overrides `Data.tfds_data_dir`, for which T5X has a flag.
        cache_dirs: overrides `Data.cache_dirs`, likewise.

    Raises:
        UserError: if a file, a name or a value is invalid.
    """
    flags = {"Data.tfds_data_dir": tfds_data_dir, "Data.cache_dirs": list(cache_dirs)}
    overrides = {name: value for name, value in flags.items() if value}
    return parse_config(gin_parser.read_settings(files, bindings, search_paths) | overrides)


def parse_config(values: SettingValues) -> ExperimentConfig:
    """Returns the typed configuration. Raises `UserError` if a value or a group is invalid."""
    groups = {to_snake(name): parse_group(name, values) for name in GROUPS if name != "Model"}
    return ExperimentConfig(**groups, explicit_values=dict(values))


def parse_model(config: ExperimentConfig, base: ModelConfig | None, **defaults: Any) -> ModelConfig:
    """Returns the model that the `Model` settings of `config` describe.

    Args:
        base: the model of a checkpoint, which supplies the fields that `config` does not set.
        defaults: values for the fields that neither `config` nor `base` supplies.

    Raises:
        UserError: if a field is missing or invalid.
    """
    fields = defaults | (dataclasses.asdict(base) if base else {})
    base_values = {f"Model.{field}": value for field, value in fields.items()}
    try:
        model: ModelConfig = parse_group("Model", {**base_values, **config.explicit_values})
    except MissingSettingError as error:
        raise UserError(
            f"There is no model: {error} Add a size file, as in --gin_file "
            "gin/sizes/t5/small.gin, or set INITIAL_CHECKPOINT_PATH."
        ) from error
    return model


def parse_group(group: str, values: SettingValues) -> Any:
    """Returns an instance of `GROUPS[group]`, built from that group's keys in `values`."""
    fields = {
        name.removeprefix(f"{group}."): value
        for name, value in values.items()
        if name.startswith(f"{group}.") and value is not None
    }
    try:
        return validate_config(
            GROUPS[group], fields, lambda field: aliases.get_display_name(f"{group}.{field}")
        )
    except UserError as error:
        if not str(error).startswith("TASK_FEATURE_LENGTHS"):
            raise
        example = """--gin.TASK_FEATURE_LENGTHS="{'inputs': 512, 'targets': 114}\""""
        raise UserError(f"{error} Write {example}.") from error
