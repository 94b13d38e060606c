"""Test helpers that load tasks, read their records, and write their files."""

from pathlib import Path

from t5jax import tasks
from t5jax.data.config import DataConfig
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.data.sources import base


def load_mixture(name=None, **config):
    config = {
        key: str(value) if isinstance(value, Path) else value for key, value in config.items()
    }
    return tasks.load_mixture(DataConfig(task=name, **config), SpanCorruption())


def load_task(name, **config):
    (task,) = load_mixture(name, **config).tasks
    return task


def read_records(name, split, **config):
    return list(base.iterate_records(load_task(name, **config).source, split))


def get_mixing_fractions(mixture, by="name"):
    return {getattr(task, by): fraction for task, fraction in mixture.task_fractions}


def normalize_rates(rates):
    return {name: rate / sum(rates.values()) for name, rate in rates.items()}


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
