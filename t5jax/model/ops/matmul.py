"""The model's matmuls, each in the form that is fastest on the platform.

Shape suffixes: T tokens, I input features, O output features, X and Y any matrix dimensions; for
the others, see `t5jax.model`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from t5jax.model.config import ComputeConfig
from t5jax.model.quantization import QuantizedKernel

# XLA's CPU matmul first repacks its right operand. Up to this many rows, repacking the weights
# takes longer than transposing the output, so the operands are swapped.
_MAX_SWAPPED_ROW_COUNT = 128
_MIN_SWAPPED_INT8_ROW_COUNT = 8


class TransposedKernel(NamedTuple):
    """A kernel that is stored `[out, in]`."""

    weight_OI: jax.Array


Kernel = jax.Array | TransposedKernel | QuantizedKernel


def compute_einsum(
    subscripts: str, a: jax.Array, b: jax.Array, dtype: str | None = None
) -> jax.Array:
    """Computes `jnp.einsum` of two arrays of the same dtype; `dtype="float32"` widens the result.

    Float32 operands use full float32 precision on accelerators too. Int8 operands give int32.
    """
    if a.dtype == jnp.int8:
        return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.int32)
    if a.dtype == jnp.float32:
        return jnp.einsum(subscripts, a, b, precision="highest")
    return (
        _einsum_to_float32(subscripts, a, b) if dtype == "float32" else jnp.einsum(subscripts, a, b)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _einsum_to_float32(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum of bfloat16 into float32. JAX's own backward pass would multiply in float32."""
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _einsum_to_float32_backward(
    subscripts: str, operands: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    _, vjp_function = jax.vjp(functools.partial(jnp.einsum, subscripts), *operands)
    return vjp_function(cotangent.astype(operands[0].dtype))


_einsum_to_float32.defvjp(
    lambda s, a, b: (_einsum_to_float32(s, a, b), (a, b)), _einsum_to_float32_backward
)


def apply_linear(
    x: jax.Array, kernel: Kernel, compute: ComputeConfig, dtype: str | None = None
) -> jax.Array:
    """Multiplies `x`, `[..., in]`, by `kernel` in `compute.precision`, with a result of `dtype`."""
    x_TI = x.reshape(-1, x.shape[-1]).astype(compute.precision)
    if isinstance(kernel, QuantizedKernel):
        multiply = functools.partial(_matmul_transposed, compute=compute, dtype=None)
        y_TO = kernel.multiply_inputs(x_TI, multiply).astype(dtype or compute.precision)
    elif isinstance(kernel, TransposedKernel):
        y_TO = _matmul_transposed(x_TI, kernel.weight_OI.astype(compute.precision), compute, dtype)
    else:
        y_TO = compute_einsum("ti,i...->t...", x_TI, kernel.astype(compute.precision), dtype)
    return y_TO.reshape(*x.shape[:-1], *y_TO.shape[1:])


def prepare_for_decoding(kernel_IO: jax.Array, compute: ComputeConfig) -> Kernel:
    """Returns `kernel_IO` in the dtype and layout that is fastest in `apply_linear` of few rows."""
    kernel_IO = kernel_IO.astype(compute.precision)
    if compute.platform == "cpu":
        return TransposedKernel(jax.block_until_ready(kernel_IO.T))
    return kernel_IO


def _matmul_transposed(
    x_TI: jax.Array, weight_OI: jax.Array, compute: ComputeConfig, dtype: str | None
) -> jax.Array:
    row_count = len(x_TI)
    min_row_count = _MIN_SWAPPED_INT8_ROW_COUNT if x_TI.dtype == jnp.int8 else 1
    if compute.platform == "cpu" and min_row_count <= row_count <= _MAX_SWAPPED_ROW_COUNT:
        # XLA runs a matrix-vector product on only one core, so a single row is padded.
        x_TI = jnp.pad(x_TI, ((0, int(row_count == 1)), (0, 0)))
        y_OT = compute_einsum("oi,ti->ot", weight_OI, x_TI, dtype)
        # Without the barrier, XLA would swap the operands back.
        return jax.lax.optimization_barrier(y_OT).T[:row_count]
    return compute_einsum("ti,oi->to", x_TI, weight_OI, dtype)


def constrain_row_major(x: jax.Array, compute: ComputeConfig) -> jax.Array:
    """Keeps `x` and its gradient row-major. XLA's CPU matmul upcasts bfloat16 in other layouts."""
    if compute.platform != "cpu" or compute.precision == "float32":
        return x
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
