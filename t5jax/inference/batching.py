"""Packs the examples of inference into full rows of a few shapes, so few programs are compiled.

An example has one or more features, such as inputs and targets. Shape suffixes: N examples, F
features, R rows.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from t5jax.data.examples import IntArray
from t5jax.model import Network
from t5jax.parallel.mesh import get_mesh_shape
from t5jax.vocabulary import Ids

_CPU_BATCH_TOKEN_COUNT, _ACCELERATOR_BATCH_TOKEN_COUNT = 512, 8192
_COMPILE_COST_IN_BATCHES = 8
_ROW_LENGTHS = (128, 256, 384, 512, 1024)
_SAMPLE_SIZE = 256
_MAX_OPEN_ROW_COUNT = 8192  # Only the last rows take more examples, so packing takes linear time.
_SAMPLING_MARGIN = 0.95  # A cost that is estimated from a sample can be this much too low.
# Attention takes as long as the weight matmuls in a row of this many times `d_model` tokens.
_ATTENTION_LENGTH_RATIO = 3.5


class PackedExamples(NamedTuple):
    """The layout of one batch. Its examples are in the order of their rows and offsets.

    Attributes:
        indices_N: each example's index in the arguments of `plan_batches`.
        rows_N: its row.
        offsets_NF: the position in the row at which each of its features starts.
        row_count: the number of rows, including empty ones.
        row_lengths_F: the length of each feature's rows.
    """

    indices_N: IntArray
    rows_N: IntArray
    offsets_NF: IntArray
    row_count: int
    row_lengths_F: IntArray

    @property
    def segments_N(self) -> IntArray:
        """Each example's segment id: its number within its row, from 1."""
        return np.arange(1, len(self.rows_N) + 1) - np.searchsorted(self.rows_N, self.rows_N)

    def pack_feature(self, feature: int, sequences: Sequence[Ids]) -> tuple[Ids, Ids]:
        """Returns the token ids and segment ids `[R, L]` of the examples' `sequences`."""
        shape = 2, self.row_count, self.row_lengths_F[feature]
        tokens, segments = np.zeros(shape, np.int32)
        positions = zip(self.rows_N, self.offsets_NF[:, feature], self.segments_N, strict=True)
        for ids, (row, offset, segment) in zip(sequences, positions, strict=True):
            tokens[row, offset : offset + len(ids)] = ids
            segments[row, offset : offset + len(ids)] = segment
        return tokens, segments


def round_up_to_power_of_two(value: int | np.integer) -> int:
    """Returns the smallest power of 2 that is at least `value`."""
    return 1 << max(0, int(value) - 1).bit_length()


def round_down_to_power_of_two(value: float) -> int:
    """Returns the largest power of 2 that is at most `value`, or 1 if there is none."""
    return round_up_to_power_of_two(int(max(value, 1)) + 1) // 2


def get_shard_count(model: Network) -> int:
    """Returns the number of shards into which the rows of a batch are split."""
    return get_mesh_shape(model.compute.mesh).data_parallel_size


def plan_batches(
    lengths_NF: IntArray, model: Network, max_token_count: float = math.inf
) -> Iterator[PackedExamples]:
    """Yields batches that hold all examples, roughly the longest first.

    Examples are dealt evenly to the shards. A few long examples get rows of their own shape, if
    that saves more time than it takes to compile another program.

    Args:
        lengths_NF: the number of positions that each example takes, of which the minimum is 1.
        model: the model that processes the batches.
        max_token_count: limits a shard's part of a batch, unless that is a single row.
    """
    lengths_NF, shard_count = np.maximum(lengths_NF, 1), get_shard_count(model)
    token_count = min(max_token_count, _get_batch_token_count(model))
    indices = np.argsort(-(lengths_NF / lengths_NF.mean(axis=0)).max(axis=1), kind="stable")
    while len(indices):
        lengths, shards = lengths_NF[indices], np.arange(len(indices)) % shard_count
        row_lengths_F, _ = _choose_row_lengths(lengths, model)
        rows, offsets = np.zeros(len(indices), int), np.zeros_like(lengths)  # Within a shard.
        for part in (slice(shard, None, shard_count) for shard in range(shard_count)):
            rows[part], offsets[part] = _assign_rows(lengths[part], row_lengths_F)
        max_row_count = round_down_to_power_of_two(token_count / row_lengths_F.max())
        row_count = min(max_row_count, round_up_to_power_of_two(rows.max() + 1))
        end = _find_shape_change(lengths, rows, row_count, row_lengths_F, model)
        batches, batch_rows = rows // row_count, shards * row_count + rows % row_count
        order = np.lexsort((batch_rows, batches))[: (rows < end).sum()]
        for batch in np.split(order, 1 + np.flatnonzero(np.diff(batches[order]))):
            yield PackedExamples(
                indices[batch],
                batch_rows[batch],
                offsets[batch],
                shard_count * row_count,
                row_lengths_F,
            )
        indices = indices[rows >= end]


def _assign_rows(lengths_NF: IntArray, row_lengths_F: IntArray) -> tuple[IntArray, IntArray]:
    """Returns each example's row and its offsets there, by first-fit packing."""
    rows_N, offsets_NF = np.zeros(len(lengths_NF), int), np.zeros_like(lengths_NF)
    free_FR = np.repeat(row_lengths_F[:, None], len(lengths_NF), axis=1).astype(np.int32)
    row_count = 0
    for index, lengths_F1 in enumerate(lengths_NF[:, :, None].astype(np.int32)):
        start = max(0, row_count - _MAX_OPEN_ROW_COUNT)
        has_room = (free_FR[:, start : row_count + 1] >= lengths_F1).all(axis=0)
        row = rows_N[index] = start + has_room.argmax()
        offsets_NF[index] = row_lengths_F - free_FR[:, row]
        free_FR[:, row] -= lengths_F1[:, 0]
        row_count = max(row_count, row + 1)
    return rows_N, offsets_NF


def _choose_row_lengths(lengths_NF: IntArray, model: Network) -> tuple[IntArray, float]:
    """Returns the row lengths that pack a sample most cheaply, and the cost of all examples."""
    sample_NF = lengths_NF[:: math.ceil(len(lengths_NF) / _SAMPLE_SIZE)]
    totals_F, maxima_F = lengths_NF.sum(axis=0) / get_shard_count(model), lengths_NF.max(axis=0)
    candidates = {
        tuple(map(_round_up_row_length, np.maximum(maxima_F, totals_F * fraction)))
        for fraction in np.minimum(np.divide(_ROW_LENGTHS, totals_F.max()), 1)
    }

    def estimate_cost(row_lengths_F: IntArray) -> float:
        sample_row_count = _assign_rows(sample_NF, row_lengths_F)[0].max() + 1
        row_count = sample_row_count * len(lengths_NF) / len(sample_NF)
        return row_count * _estimate_row_cost(row_lengths_F, model)

    cost, row_lengths = min((estimate_cost(np.array(shape)), shape) for shape in candidates)
    return np.array(row_lengths), cost


def _round_up_row_length(length: float) -> int:
    """Rounds up to 16, 32, 64 or 128, and from there to one of four lengths per doubling."""
    power_of_two = round_up_to_power_of_two(max(round(length), 16))
    step = power_of_two if power_of_two <= 128 else power_of_two // 8
    return max(1, math.ceil(round(length) / step)) * step


def _estimate_row_cost(row_lengths_F: IntArray, model: Network) -> float:
    """Returns the time of one row, in units of one token's weight matmuls."""
    attention_cost = row_lengths_F.max() / (_ATTENTION_LENGTH_RATIO * model.config.d_model)
    return float(row_lengths_F.sum() * (1 + attention_cost))


def _find_shape_change(
    lengths_NF: IntArray, rows_N: IntArray, row_count: int, row_lengths_F: IntArray, model: Network
) -> int:
    """Returns the row from which the examples are cheaper to repack, or else the number of rows."""
    total_row_count = int(rows_N.max()) + 1
    compile_cost = _COMPILE_COST_IN_BATCHES * _get_batch_token_count(model) * get_shard_count(model)
    row_cost = _estimate_row_cost(row_lengths_F, model) * get_shard_count(model)
    savings = {total_row_count: 0.0}
    for end in {row_count * math.ceil(total_row_count / row_count / n) for n in (4, 32, 256)}:
        if (remaining_cost := (total_row_count - end) * row_cost) > 2 * compile_cost:
            _, repacked_cost = _choose_row_lengths(lengths_NF[rows_N >= end], model)
            savings[end] = _SAMPLING_MARGIN * remaining_cost - repacked_cost - compile_cost
    return max(savings, key=savings.__getitem__)


def _get_batch_token_count(model: Network) -> int:
    is_cpu = model.compute.platform == "cpu"
    return _CPU_BATCH_TOKEN_COUNT if is_cpu else _ACCELERATOR_BATCH_TOKEN_COUNT
