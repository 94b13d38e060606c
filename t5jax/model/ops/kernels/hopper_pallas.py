"""The Pallas kernels of fused attention on Hopper GPUs. `hopper` prepares their arguments.

One thread block is one warpgroup. It keeps one resident tile of `TILE_SIZE` queries (or keys) of
one head, and streams the tiles of keys (or queries) that are not masked. Several blocks share each
multiprocessor, so one block's softmax overlaps another's matmuls. Every output element is written
by exactly one block and there are no atomics, so results are bitwise reproducible.

Shape suffixes: I tiles, G tile diagonals; for the others, see `t5jax.model`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from t5jax.model.position_bias import TILE_SIZE, TiledBias

_STAGE_COUNT = 2  # With more, fewer blocks would fit in a multiprocessor's shared memory.
_LOG2_E = math.log2(math.e)
_INITIAL_MAXIMUM = -1e30  # Finite, so that a query with no visible key gives 0 and not NaN.
_MATRIX_LAYOUT = plgpu.Layout.WGMMA
_ROW_LAYOUT = plgpu.Layout.WGMMA.reduce(1)
_COLUMN_LAYOUT = plgpu.Layout.WGMMA.reduce(0)
_SWIZZLE = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]

Ref = Any


class Visibility(NamedTuple):
    """Which streamed positions each resident position attends to, or is attended to by.

    Attributes:
        ranges_B2L: the first such position, and the one after the last.
        tile_ranges_BI4: for each resident tile, the half-open range of streamed tiles to visit,
            and the half-open range of those that need no mask.
    """

    ranges_B2L: jax.Array
    tile_ranges_BI4: jax.Array


@dataclasses.dataclass(frozen=True)
class _ThreadBlock:
    """The state and operations of one thread block, shared by the forward and backward kernels.

    `visibility` and `bias` are a `Visibility` and a `TiledBias` of references to global memory.
    """

    row: jax.Array
    head: jax.Array
    tile: jax.Array
    scratch: dict[str, Ref]
    visibility: Ref
    bias: Ref | None
    is_key_tile: bool = False

    def get_tile(self, array_BLHK: Ref, tile: jax.Array) -> Ref:
        """Returns a reference to one tile of this block's row and head."""
        return array_BLHK.at[self.row, pl.ds(tile * TILE_SIZE, TILE_SIZE), self.head]

    def load_resident(self, arrays: Sequence[Ref]) -> list[Ref]:
        """Starts copying this block's tile of each array. `stream_tiles` waits for them."""
        buffers = self.scratch["resident"][: len(arrays)]
        for array, buffer in zip(arrays, buffers, strict=True):
            source = self.get_tile(array, self.tile)
            plgpu.copy_gmem_to_smem(source, buffer, self.scratch["resident_loaded"])
        return buffers

    def store_resident(self, values: Sequence[jax.Array], arrays: Sequence[Ref]) -> None:
        """Writes this block's tile of each array, through the resident buffers."""
        buffers = self.scratch["resident"][: len(arrays)]
        for value, buffer in zip(values, buffers, strict=True):
            buffer[...] = value.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffer, array in zip(buffers, arrays, strict=True):
            plgpu.copy_smem_to_gmem(buffer, self.get_tile(array, self.tile))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def locate_bias(self, streamed_tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the index into `tiles_HGTT` for a streamed tile, and whether it is in bounds."""
        assert self.bias is not None
        diagonal = self.tile - streamed_tile if self.is_key_tile else streamed_tile - self.tile
        index = diagonal - self.bias.first_diagonal
        return index, (index >= 0) & (index < self.bias.tiles_HGTT.shape[1])

    def stream_tiles[Carry](
        self,
        arrays: Sequence[Ref],
        step: Callable[..., Carry],
        carry: Carry,
        statistics_BHI2T: Ref | None = None,
    ) -> Carry:
        """Folds `step(carry, tile, bias, *buffers)` over the visible tiles of `arrays`.

        `bias` is the float32 bias of the two tiles, and minus infinity where a key is masked.
        `buffers` hold the tile of each array, and then that of any statistics.
        """
        scratch = self.scratch
        ranges_B2L, tile_ranges_BI4 = self.visibility
        first, end, first_unmasked, end_unmasked = (
            tile_ranges_BI4[self.row, self.tile, index] for index in range(4)
        )

        def fetch_tile(tile: jax.Array, stage: jax.Array | int) -> None:
            for array, buffer in zip(arrays, scratch["streamed"], strict=True):
                plgpu.copy_gmem_to_smem(
                    self.get_tile(array, tile),
                    buffer.at[stage],
                    scratch["streamed_loaded"].at[stage],
                )
            if statistics_BHI2T is not None:
                plgpu.copy_gmem_to_smem(
                    statistics_BHI2T.at[self.row, self.head, tile],
                    scratch["statistics"].at[stage],
                    scratch["statistics_loaded"].at[stage],
                )

        def fetch_bias(tile: jax.Array) -> None:
            if self.bias is not None:
                index, is_near = self.locate_bias(tile)
                source = self.bias.tiles_HGTT.at[self.head, index]

                @pl.when(is_near & (tile < end))
                def _() -> None:
                    plgpu.copy_gmem_to_smem(source, scratch["bias"], scratch["bias_loaded"])

        fetch_bias(first)
        for stage in range(_STAGE_COUNT):
            pl.when(first + stage < end)(functools.partial(fetch_tile, first + stage, stage))
        positions = pl.ds(self.tile * TILE_SIZE, TILE_SIZE)
        starts, stops = (
            plgpu.load(
                ranges_B2L.at[self.row, index, positions], layout=_ROW_LAYOUT, optimized=False
            )
            for index in range(2)
        )
        if self.bias is not None:
            constants = [self.bias.constants_H2[self.head, side] for side in range(2)]
        plgpu.barrier_wait(scratch["resident_loaded"])

        def read_bias(tile: jax.Array) -> jax.Array:
            if self.bias is None:
                return _fill_registers(0, (TILE_SIZE, TILE_SIZE), _MATRIX_LAYOUT)
            index, is_near = self.locate_bias(tile)

            def read_tile() -> jax.Array:
                plgpu.barrier_wait(scratch["bias_loaded"])
                values = plgpu.load(scratch["bias"], layout=_MATRIX_LAYOUT).astype(jnp.float32)
                plgpu.commit_smem()  # Orders this read before the next asynchronous write.
                return values

            constant = jnp.where(index < 0, *constants)
            return jax.lax.cond(
                is_near,
                read_tile,
                lambda: _fill_registers(constant, (TILE_SIZE, TILE_SIZE), _MATRIX_LAYOUT),
            )

        def apply_mask(tile: jax.Array, scores: jax.Array) -> jax.Array:
            columns = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=_MATRIX_LAYOUT)
            # Subtracting the offset from the bounds instead would keep 16 more registers live.
            columns += tile * TILE_SIZE
            start, stop = (_broadcast_per_row(bound, scores) for bound in (starts, stops))
            return jnp.where((columns >= start) & (columns < stop), scores, -jnp.inf)

        def process_tile(tile: jax.Array, carry: Carry) -> Carry:
            stage = jax.lax.rem(tile - first, _STAGE_COUNT)
            buffers = [buffer.at[stage] for buffer in scratch["streamed"]]
            bias = read_bias(tile)
            fetch_bias(tile + 1)
            needs_mask = (tile < first_unmasked) | (tile >= end_unmasked)
            bias = jax.lax.cond(needs_mask, lambda: apply_mask(tile, bias), lambda: bias)
            plgpu.barrier_wait(scratch["streamed_loaded"].at[stage])
            if statistics_BHI2T is not None:
                plgpu.barrier_wait(scratch["statistics_loaded"].at[stage])
                buffers.append(scratch["statistics"].at[stage])
            carry = step(carry, tile, bias, *buffers)

            @pl.when(tile + _STAGE_COUNT < end)
            def _() -> None:
                if statistics_BHI2T is not None:
                    plgpu.commit_smem()  # The step has read the statistics into registers.
                fetch_tile(tile + _STAGE_COUNT, stage)

            return carry

        return jax.lax.fori_loop(first, end, process_tile, carry)


def _fill_registers(value: Any, shape: tuple[int, ...], layout: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _broadcast_per_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(vector, like.shape, [0])


def _broadcast_per_column(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(vector, like.shape, [1])


def _multiply_add(*terms: tuple[jax.Array, Any, Ref]) -> tuple[jax.Array, ...]:
    """Returns `addend + left @ right` for each term. The matmuls are issued together."""

    def issue_matmuls(accumulators: Sequence[Ref]) -> None:
        for accumulator, (_, left, right) in zip(accumulators, terms, strict=True):
            plgpu.wgmma(accumulator, left, right)

    return pl.run_state(issue_matmuls)(tuple(plgpu.ACC.init(addend) for addend, _, _ in terms))


def _unstack_projections(projections: Sequence[Ref]) -> list[Ref]:
    """Returns views of the queries, keys and values in `[B, L, N, H, K]` arrays."""
    return [array.at[:, :, index] for array in projections for index in range(array.shape[2])]


def _build_kernel(
    body: Callable[..., None],
    out_type: Any,
    queries_BTNHK: jax.Array,
    tile_count: int,
    resident_count: int,
    has_bias: bool,
    **scratch: Any,
) -> Callable[..., Any]:
    """Returns a kernel whose blocks call `body((row, head, tile), scratch, *inputs, *outputs)`."""
    (row_count, _, _, head_count, head_size), dtype = queries_BTNHK.shape, queries_BTNHK.dtype
    resident_buffer = plgpu.SMEM((TILE_SIZE, head_size), dtype, transforms=_SWIZZLE)
    streamed_buffer = plgpu.SMEM((_STAGE_COUNT, TILE_SIZE, head_size), dtype, transforms=_SWIZZLE)
    scratch |= {
        "resident": [resident_buffer] * resident_count,
        "resident_loaded": plgpu.Barrier(num_arrivals=resident_count),
        "streamed": [streamed_buffer] * 2,
        "streamed_loaded": plgpu.Barrier(num_arrivals=2, num_barriers=_STAGE_COUNT),
    }
    if has_bias:
        scratch["bias"] = plgpu.SMEM((TILE_SIZE, TILE_SIZE), jnp.float16, transforms=_SWIZZLE)
        scratch["bias_loaded"] = plgpu.Barrier()
    grid_names = ("rows", "heads", "tiles")

    def kernel(*refs: Ref, **scratch: Ref) -> None:
        body(tuple(map(jax.lax.axis_index, grid_names)), scratch, *refs)

    return plgpu.kernel(
        kernel,
        out_type=out_type,
        scratch_types=scratch,
        grid=(row_count, head_count, tile_count),
        grid_names=grid_names,
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        kernel_name=f"attention_{body.__name__}",
    )


def run_forward(
    projections: Sequence[jax.Array],
    visibility: Visibility,
    bias: TiledBias | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the attention output `[B, T, H, K]` and each query's log2 partition `[B, H, T]`."""
    row_count, length, _, head_count, head_size = projections[0].shape

    def forward(indices: Any, scratch: dict[str, Ref], *refs: Ref) -> None:
        projections, visibility, bias, output, log_partitions = refs
        queries, keys, values = _unstack_projections(projections)
        row, head, tile = indices
        block = _ThreadBlock(row, head, tile, scratch, visibility, bias)
        (query,) = block.load_resident([queries])

        def step(carry: Any, _: jax.Array, bias: jax.Array, key: Ref, value: Ref) -> Any:
            accumulator, previous_maximum, partition = carry
            (scores,) = _multiply_add((bias, query, key.T))
            maximum = jnp.maximum(previous_maximum, scores.max(axis=1) * _LOG2_E)
            correction = jnp.exp2(previous_maximum - maximum)
            weights = jnp.exp2(scores * _LOG2_E - _broadcast_per_row(maximum, scores))
            partition = partition * correction + weights.sum(axis=1)
            accumulator *= _broadcast_per_row(correction, accumulator)
            (accumulator,) = _multiply_add((accumulator, weights.astype(value.dtype), value))
            return accumulator, maximum, partition

        initial = (
            _fill_registers(0, (TILE_SIZE, head_size), _MATRIX_LAYOUT),
            _fill_registers(_INITIAL_MAXIMUM, (TILE_SIZE,), _ROW_LAYOUT),
            _fill_registers(0, (TILE_SIZE,), _ROW_LAYOUT),
        )
        accumulator, maximum, partition = block.stream_tiles([keys, values], step, initial)
        partition = jnp.maximum(partition, 1e-30)
        positions = pl.ds(tile * TILE_SIZE, TILE_SIZE)
        log_partitions[row, head, positions] = maximum + jnp.log(partition) * _LOG2_E
        block.store_resident(
            [accumulator * _broadcast_per_row(1 / partition, accumulator)], [output]
        )

    out_type = (
        jax.ShapeDtypeStruct((row_count, length, head_count, head_size), projections[0].dtype),
        jax.ShapeDtypeStruct((row_count, head_count, length), jnp.float32),
    )
    kernel = _build_kernel(
        forward, out_type, projections[0], length // TILE_SIZE, 1, bias is not None
    )
    return kernel(tuple(projections), visibility, bias)


def run_backward(
    projections: Sequence[jax.Array],
    cotangent_BTHK: jax.Array,
    statistics_BHI2T: jax.Array,
    visibilities: tuple[Visibility, Visibility],
    bias: TiledBias | None,
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, jax.Array] | None]:
    """Returns the gradients of `projections`, and the score gradients that the bias needs.

    Blocks with a resident query tile compute the queries' gradient, and those with a resident key
    tile compute the keys' and the values'. Both are in one launch, so they share the L2 cache.

    Args:
        projections: the queries, keys and values, along N of `[B, L, N, H, K]` arrays.
        cotangent_BTHK: the gradient of the attention output.
        statistics_BHI2T: each query's log2 partition, and `-sum(output * cotangent)`.
        visibilities: the `Visibility` of the queries, and that of the keys.
        bias: the position bias, or None.

    Returns:
        The gradients, and None without a bias. With one, the second result has the score gradients
        `[B, H, I, G, TILE_SIZE, TILE_SIZE]` of near tiles, uninitialized for a tile that is not
        visited, and each query's sums `[B, H, 2, T]` over the tiles before and after those.
    """
    row_count, length, _, head_count, head_size = projections[0].shape
    query_tile_count, dtype = length // TILE_SIZE, projections[0].dtype

    def backward(indices: Any, scratch: dict[str, Ref], *refs: Ref) -> None:
        projections, cotangents, statistics, visibilities, biases, gradients, bias_gradients = refs
        queries, keys, values = _unstack_projections(projections)
        query_gradients, *key_value_gradients = _unstack_projections(gradients)
        row, head, tile = indices

        @pl.when(tile < query_tile_count)
        def _() -> None:
            block = _ThreadBlock(row, head, tile, scratch, visibilities[0], biases[0])
            query, cotangent = block.load_resident([queries, cotangents])
            log_partition, offset = (
                plgpu.load(
                    statistics.at[row, head, tile, index], layout=_ROW_LAYOUT, optimized=False
                )
                for index in range(2)
            )

            def step(carry: Any, key_tile: jax.Array, bias: jax.Array, key: Ref, value: Ref) -> Any:
                accumulator, far_sums = carry
                scores, d_weights = _multiply_add(
                    (bias, query, key.T), (_broadcast_per_row(offset, bias), cotangent, value.T)
                )
                weights = jnp.exp2(scores * _LOG2_E - _broadcast_per_row(log_partition, bias))
                d_scores = weights * d_weights
                d_scores_cast = d_scores.astype(dtype)
                if bias_gradients is not None:
                    index, is_near = block.locate_bias(key_tile)

                    def store_tile() -> Any:
                        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                        scratch["d_scores"][...] = d_scores_cast
                        plgpu.commit_smem()
                        target = bias_gradients[0].at[row, head, tile, index]
                        plgpu.copy_smem_to_gmem(scratch["d_scores"], target)
                        return far_sums

                    def add_to_sums() -> Any:
                        sums, is_before = d_scores.sum(axis=1), (index < 0).astype(jnp.float32)
                        return far_sums[0] + sums * is_before, far_sums[1] + sums * (1 - is_before)

                    far_sums = jax.lax.cond(is_near, store_tile, add_to_sums)
                return *_multiply_add((accumulator, d_scores_cast, key)), far_sums

            far_sums = (
                ()
                if bias_gradients is None
                else (_fill_registers(0, (TILE_SIZE,), _ROW_LAYOUT),) * 2
            )
            initial = _fill_registers(0, (TILE_SIZE, head_size), _MATRIX_LAYOUT), far_sums
            accumulator, far_sums = block.stream_tiles([keys, values], step, initial)
            for side, sums in enumerate(far_sums):
                bias_gradients[1][row, head, side, pl.ds(tile * TILE_SIZE, TILE_SIZE)] = sums
            block.store_resident([accumulator], [query_gradients])

        @pl.when(tile >= query_tile_count)
        def _() -> None:
            key_tile = tile - query_tile_count
            block = _ThreadBlock(
                row, head, key_tile, scratch, visibilities[1], biases[1], is_key_tile=True
            )
            key, value = block.load_resident([keys, values])

            def step(accumulators: Any, _: jax.Array, bias: jax.Array, *buffers: Ref) -> Any:
                query, cotangent, statistics = buffers

                def read_statistic(index: int) -> jax.Array:
                    return _broadcast_per_column(
                        plgpu.load(statistics.at[index], layout=_COLUMN_LAYOUT), bias
                    )

                scores, d_weights = _multiply_add(
                    (bias, key, query.T), (read_statistic(1), value, cotangent.T)
                )
                weights = jnp.exp2(scores * _LOG2_E - read_statistic(0))
                return _multiply_add(
                    (accumulators[0], (weights * d_weights).astype(dtype), query),
                    (accumulators[1], weights.astype(dtype), cotangent),
                )

            initial = (_fill_registers(0, (TILE_SIZE, head_size), _MATRIX_LAYOUT),) * 2
            accumulators = block.stream_tiles([queries, cotangents], step, initial, statistics)
            block.store_resident(accumulators, key_value_gradients)

    scratch = {
        "statistics": plgpu.SMEM((_STAGE_COUNT, 2, TILE_SIZE), jnp.float32),
        "statistics_loaded": plgpu.Barrier(num_barriers=_STAGE_COUNT),
    }
    transposed_bias = bias_type = None
    if bias is not None:
        scratch["d_scores"] = plgpu.SMEM((TILE_SIZE, TILE_SIZE), dtype, transforms=_SWIZZLE)
        transposed_bias = dataclasses.replace(bias, tiles_HGTT=bias.tiles_HGTT.swapaxes(2, 3))
        near_shape = row_count, head_count, query_tile_count, *bias.tiles_HGTT.shape[1:]
        bias_type = (
            jax.ShapeDtypeStruct(near_shape, dtype),
            jax.ShapeDtypeStruct((row_count, head_count, 2, length), jnp.float32),
        )
    out_type = tuple(jax.ShapeDtypeStruct(array.shape, dtype) for array in projections), bias_type
    tile_count = query_tile_count + projections[-1].shape[1] // TILE_SIZE
    kernel = _build_kernel(
        backward, out_type, projections[0], tile_count, 2, bias is not None, **scratch
    )
    return kernel(
        tuple(projections), cotangent_BTHK, statistics_BHI2T, visibilities, (bias, transposed_bias)
    )
