"""Serializes the typed configuration to settings by key, and to the text of config.gin."""

import dataclasses
import json
from typing import Any

from pydantic.alias_generators import to_snake

from t5jax.config import gin_parser
from t5jax.config.schema import GROUPS, ResolvedConfig


def flatten_config(config: ResolvedConfig) -> dict[str, Any]:
    """Returns every setting of `config`, by `Group.field`."""
    return flatten_groups(*(getattr(config, to_snake(name)) for name in GROUPS))


def flatten_groups(*groups: Any) -> dict[str, Any]:
    """Returns the fields of `groups` by `Group.field`, as JSON values comparable to stored ones."""
    values: dict[str, Any] = {}
    for group in groups:
        (name,) = (name for name, config_class in GROUPS.items() if isinstance(group, config_class))
        values |= {f"{name}.{field}": value for field, value in dataclasses.asdict(group).items()}
    return json.loads(json.dumps(values))


def render_config(config: ResolvedConfig, initial_source: str | None) -> str:
    """Returns the text of a gin file that reproduces the run.

    Args:
        initial_source: the exact source of the initial weights, for a comment.
    """
    values = flatten_config(config) | {"Run.epochs": None}
    if config.run.initial_checkpoint:
        values |= {"Run.steps": None, "Run.relative_steps": config.run.steps}
    comment = f"# The initial weights were {initial_source!r}.\n" if initial_source else ""
    return comment + gin_parser.render_settings(values)
