"""Builds the data pipeline that a dictionary of settings describes."""

from t5jax.config.parsing import parse_config
from t5jax.setup.data import build_pipeline
from t5jax.setup.experiment import open_experiment


def build_test_pipeline(settings):
    """Returns the `DataPipeline` of `settings`, keyed by `Group.field`. Needs no run directory."""
    return build_pipeline(open_experiment(parse_config(settings)))
