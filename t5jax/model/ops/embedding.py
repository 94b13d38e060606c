"""The embedding lookup, with a gradient that is fast and deterministic on a GPU.

Shape suffixes: V table rows, D model dimension, N tokens, which are sorted into B blocks of T.
"""

import functools

import jax
import jax.numpy as jnp

from t5jax.model.config import ComputeConfig
from t5jax.model.ops.matmul import compute_einsum

_BLOCK_SIZE = 128


def look_up_embeddings(table_VD: jax.Array, ids: jax.Array, compute: ComputeConfig) -> jax.Array:
    """Returns the rows `[..., D]` of `table_VD` for `ids`, in `compute.precision`."""
    if compute.platform != "gpu":
        return table_VD[ids].astype(compute.precision)
    return _look_up_rows(compute.precision, table_VD, ids)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _look_up_rows(dtype: str, table_VD: jax.Array, ids: jax.Array) -> jax.Array:
    return table_VD[ids].astype(dtype)


def _backward(
    _: str, residuals: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, None]:
    table_VD, ids = residuals
    rows_ND = cotangent.reshape(-1, cotangent.shape[-1])
    return _sum_by_id(rows_ND, ids.ravel(), len(table_VD)).astype(table_VD.dtype), None


_look_up_rows.defvjp(lambda dtype, *inputs: (_look_up_rows(dtype, *inputs), inputs), _backward)


def _sum_by_id(rows_ND: jax.Array, ids_N: jax.Array, id_count: int) -> jax.Array:
    """Returns the float32 segment sums `[id_count, D]` of `rows_ND` by `ids_N`.

    A GPU's scatter-add is nondeterministic, and XLA's deterministic one makes log2(N) passes over
    the rows. Here the rows are sorted by id into blocks, and summed by matmuls.
    """
    padding = -len(ids_N) % _BLOCK_SIZE
    ids_N = jnp.pad(ids_N.astype(jnp.int32), (0, padding), constant_values=id_count)
    sorted_ids_N, order_N = jax.lax.sort_key_val(ids_N, jnp.arange(len(ids_N)))
    ids_BT = sorted_ids_N.reshape(-1, _BLOCK_SIZE)
    rows_BTD = rows_ND.at[order_N.reshape(ids_BT.shape)].get(mode="clip")
    is_same_BTT = (ids_BT[:, :, None] == ids_BT[:, None]).astype(rows_ND.dtype)
    sums_BTD = compute_einsum("bts,bsd->btd", is_same_BTT, rows_BTD, "float32")

    # Only a block's first id can also be in earlier blocks, where it is the last.
    blocks_B = jnp.arange(len(ids_BT))
    continues_BB = (ids_BT[:, :1] == ids_BT[:, -1]) & (blocks_B[:, None] > blocks_B)
    carry_BD = compute_einsum("bc,cd->bd", continues_BB.astype(jnp.float32), sums_BTD[:, -1])

    ids_V = jnp.arange(id_count)
    last_index_V = jnp.searchsorted(sorted_ids_N, ids_V, side="right", method="scan_unrolled") - 1
    block_V, index_V = jnp.divmod(jnp.maximum(last_index_V, 0), _BLOCK_SIZE)
    carry_VD = jnp.where((ids_BT[block_V, 0] == ids_V)[:, None], carry_BD[block_V], 0)
    is_present_V = ids_BT[block_V, index_V] == ids_V
    return jnp.where(is_present_V[:, None], sums_BTD[block_V, index_V] + carry_VD, 0)
