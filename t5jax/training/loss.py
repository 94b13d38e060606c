"""Cross-entropy with z-loss, computed in chunks along the target length.

The logits of a whole batch can be far larger than all other activations together. Each chunk of
logits is computed, used for both the loss and its gradient, and freed, so nothing is recomputed.

Shape suffixes: B is the batch size, T the target length, V the vocabulary size, and N the number of
tokens in a chunk.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from t5jax.model import NO_ID, Model, ModelBatch, ModelConfig, Params, sequences
from t5jax.model.ops.logits import get_chunk_token_count, reduce_logits
from t5jax.model.variants import CLASSIFIER_KERNEL
from t5jax.parallel.mesh import MeshShape
from t5jax.settings import Fraction, NonNegativeFloat, settings


@settings
class Loss:
    """The settings of the loss.

    Attributes:
        z_loss: the coefficient of the squared log partition function, which keeps logits small.
        label_smoothing: the probability mass that is spread evenly over all other tokens.
        on_inputs: whether a language model is trained to predict the inputs as well as the targets.
    """

    z_loss: NonNegativeFloat = 1e-4
    label_smoothing: Fraction = 0.0
    on_inputs: bool = False


class LossTotals(NamedTuple):
    """Weighted sums over the target tokens in the loss mask. Each is a scalar.

    Attributes:
        objective: the loss that is minimized, including z-loss and label smoothing.
        cross_entropy: the negative log-likelihood.
        z_loss: the z-loss term of `objective`.
        correct_count: the number of targets that have the highest logit.
        token_count: the number of targets.
    """

    objective: jax.Array
    cross_entropy: jax.Array
    z_loss: jax.Array
    correct_count: jax.Array
    token_count: jax.Array

    @classmethod
    def create_empty(cls) -> "LossTotals":
        """Returns the totals of an empty batch."""
        return cls(*(jnp.zeros(()) for _ in cls._fields))


def get_loss_chunk_length(
    config: ModelConfig, platform: str, mesh: MeshShape, microbatch_size: int
) -> int:
    """Returns the number of target positions of a micro-batch whose logits form one chunk."""
    token_count = get_chunk_token_count(config.vocab_size, mesh.tensor, platform)
    return max(1, token_count * mesh.data_parallel_size // microbatch_size)


def prepend_inputs_to_targets(batch: ModelBatch) -> ModelBatch:
    """Returns `batch` with empty inputs, and each example's inputs at the start of its targets."""
    tokens = sequences.concatenate_examples(batch.inputs, batch.targets).tokens
    return ModelBatch(jax.tree.map(lambda x: x[:, :0], tokens), tokens)


def compute_loss_mask(config: ModelConfig, batch: ModelBatch) -> jax.Array:
    """Returns a boolean `[B, T]` mask of the targets that the loss is averaged over."""
    is_predicted_BT = (batch.targets.segments_BL > 0) & ~batch.targets.is_tag_BL
    if batch.label_ids_BT is None:
        return is_predicted_BT
    return is_predicted_BT & ((batch.label_ids_BT != NO_ID) == config.is_classifier)


def compute_loss_totals(
    model: Model,
    loss: Loss,
    chunk_length: int,
    params: Params,
    batch: ModelBatch,
    seeds_B2: jax.Array | None = None,
    weights_B: jax.Array | None = None,
) -> LossTotals:
    """Runs the model on `batch`, and returns its totals. Only `objective` is differentiable.

    Args:
        model: the model to apply.
        loss: the z-loss and label smoothing settings.
        chunk_length: the maximum number of target positions in a chunk of logits.
        params: the weights.
        batch: the inputs and targets.
        seeds_B2: each row's dropout seed; None disables dropout.
        weights_B: each row's weight in the loss; None for all ones.
    """
    states = model.compute_states(params, batch, seeds_B2)
    weights_BT = compute_loss_mask(model.config, batch).astype(jnp.float32)
    if weights_B is not None:
        weights_BT = weights_BT * weights_B[:, None]
    targets_BT = batch.label_ids_BT if model.config.is_classifier else batch.targets.ids_BL
    assert targets_BT is not None
    chunks = tuple(
        _split_into_chunks(x, chunk_length)
        for x in (states, jnp.maximum(targets_BT, 0), weights_BT)
    )
    totals = _compute_chunked_totals(model, loss, model.get_output_weight(params), *chunks)
    if batch.label_ids_BT is None or model.config.is_classifier:
        return totals
    logits_BT2 = model.project_to_label_logits(params[CLASSIFIER_KERNEL], states)
    return totals._replace(
        objective=totals.objective + _compute_next_sentence_loss(logits_BT2, batch, weights_BT)
    )


def _compute_next_sentence_loss(
    logits_BT2: jax.Array, batch: ModelBatch, weights_BT: jax.Array
) -> jax.Array:
    """Weights each label by its example's masked token count, so that the two mean losses add."""
    segments_BT, labels_BT = batch.targets.segments_BL, batch.label_ids_BT
    assert labels_BT is not None
    is_same_example_BTT = segments_BT[:, :, None] == segments_BT[:, None]
    counts_BT = (is_same_example_BTT * weights_BT[:, None]).sum(axis=-1) * (labels_BT != NO_ID)
    losses_BT = optax.softmax_cross_entropy_with_integer_labels(logits_BT2, labels_BT.clip(0))
    return (counts_BT * losses_BT).sum()


def _split_into_chunks(x: jax.Array, chunk_length: int) -> jax.Array:
    """Reshapes `[B, T, ...]` to `[chunk_count, B, t, ...]`, which keeps the row sharding."""
    batch_size, length, *feature_shape = x.shape
    chunk_count = math.ceil(length / chunk_length)
    padding = [(0, 0), (0, -length % chunk_count), *[(0, 0)] * len(feature_shape)]
    return jnp.pad(x, padding).reshape(batch_size, chunk_count, -1, *feature_shape).swapaxes(0, 1)


def _compute_totals_and_gradient(
    loss: Loss, platform: str, logits_NV: jax.Array, targets_N: jax.Array, weights_N: jax.Array
) -> tuple[LossTotals, jax.Array]:
    """Returns the totals of one chunk, and the gradient of `objective` for `logits_NV`."""
    class_count = logits_NV.shape[-1]
    max_logits_N, partition_N = reduce_logits(logits_NV, platform)
    exponentials_NV = jnp.exp(logits_NV - max_logits_N[:, None])
    log_z_N = max_logits_N + jnp.log(partition_N)
    target_logits_N = jnp.take_along_axis(logits_NV, targets_N[:, None], axis=-1)[:, 0]

    cross_entropy_N = objective_N = log_z_N - target_logits_N
    on_value, off_value = 1 - loss.label_smoothing, loss.label_smoothing / (class_count - 1)
    if loss.label_smoothing:
        # The entropy of the smoothed labels is subtracted, so that the minimum loss is 0.
        entropy = -on_value * math.log(on_value) - loss.label_smoothing * math.log(off_value)
        other_logits_N = logits_NV.sum(axis=-1) - target_logits_N
        objective_N = log_z_N - on_value * target_logits_N - off_value * other_logits_N - entropy
    z_loss_N = loss.z_loss * log_z_N**2
    per_token_values = (
        objective_N + z_loss_N,
        cross_entropy_N,
        z_loss_N,
        target_logits_N >= max_logits_N,
        1,
    )
    totals = LossTotals(*(jnp.sum(weights_N * value) for value in per_token_values))

    labels_NV = jnp.where(jnp.arange(class_count) == targets_N[:, None], on_value, off_value)
    scale_N = (1 + 2 * loss.z_loss * log_z_N) / partition_N
    return totals, (exponentials_NV * scale_N[:, None] - labels_NV) * weights_N[:, None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _compute_chunked_totals(
    model: Model,
    loss: Loss,
    output_weight: jax.Array,
    states: jax.Array,
    targets: jax.Array,
    token_weights: jax.Array,
) -> LossTotals:
    # Under `jax.jit`, the unused gradients are removed as dead code.
    return _chunked_totals_forward(model, loss, output_weight, states, targets, token_weights)[0]


def _chunked_totals_forward(
    model: Model, loss: Loss, output_weight: jax.Array, *chunks: jax.Array
) -> tuple[LossTotals, tuple[jax.Array, jax.Array]]:
    """Returns the totals, and as residuals the gradients for `output_weight` and the states."""

    def accumulate_chunk(
        carry: tuple[LossTotals, jax.Array], chunk: tuple[jax.Array, ...]
    ) -> tuple[tuple[LossTotals, jax.Array], jax.Array]:
        totals, d_weight = carry
        states, targets, token_weights = chunk
        logits, project_vjp = jax.vjp(
            model.project_to_logits, output_weight, states.reshape(-1, states.shape[-1])
        )
        chunk_totals, d_logits = _compute_totals_and_gradient(
            loss, model.compute.platform, logits, targets.ravel(), token_weights.ravel()
        )
        chunk_d_weight, d_states = project_vjp(d_logits)
        totals = jax.tree.map(jnp.add, totals, chunk_totals)
        return (totals, d_weight + chunk_d_weight), d_states.reshape(states.shape)

    initial_carry = (LossTotals.create_empty(), jnp.zeros_like(output_weight))
    (totals, d_weight), d_states = jax.lax.scan(accumulate_chunk, initial_carry, chunks)
    return totals, (d_weight, d_states)


def _chunked_totals_backward(
    model: Model, loss: Loss, gradients: tuple[jax.Array, jax.Array], cotangent: LossTotals
) -> tuple[jax.Array | None, ...]:
    d_weight, d_states = (
        (cotangent.objective * gradient).astype(gradient.dtype) for gradient in gradients
    )
    return d_weight, d_states, None, None


_compute_chunked_totals.defvjp(_chunked_totals_forward, _chunked_totals_backward)
