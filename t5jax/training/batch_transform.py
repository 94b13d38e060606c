"""The interface for transforming a batch inside the jitted step, with the current weights."""

from typing import Protocol

import jax

from t5jax.model import Model, ModelBatch, Params


class BatchTransform(Protocol):
    """Both methods are traced under `jax.jit`, and are not differentiated."""

    def compute_row_weights(self, batch: ModelBatch, step: jax.Array) -> jax.Array | None:
        """Returns each row's weight `[B]` in the training loss at `step`, or None for all ones."""

    def transform_batch(self, model: Model, params: Params, batch: ModelBatch) -> ModelBatch:
        """Returns the micro-batch to train or validate on, with the same shapes and targets."""


class IdentityTransform:
    """A `BatchTransform` that changes nothing."""

    def compute_row_weights(self, batch: ModelBatch, step: jax.Array) -> None:
        """Returns None: all rows have weight 1."""

    def transform_batch(self, model: Model, params: Params, batch: ModelBatch) -> ModelBatch:
        """Returns `batch`."""
        return batch
