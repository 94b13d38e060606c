"""Float8 matmuls with delayed scaling.

A kernel is multiplied in float8 if the weights have a `<layer>/float8_scales` entry: the scales of
the layer's input, kernel and output gradient. The cotangent of that entry is not a gradient, but
the absolute maxima (amax) of those three arrays in this pass. Their history sets later scales.

Shape suffixes: T tokens, I input features, N stacked layers.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.linen import fp8_ops

from t5jax.model.parameter_layout import Arrays, is_block_kernel

SCALES = "float8_scales"
CALIBRATION_PASSES = 4
"""Several are needed: a value that a wrong scale clips or underflows hides downstream maxima."""

_HISTORY_LENGTH = 16
_HEADROOM = 2
"""The factor by which a value may exceed its history's maximum without being clipped."""
_GROWTH_AFTER_CLIPPING = 16
_INITIAL_MAXIMA = (256.0, 4.0, 1.0)
_DTYPES = (jnp.float8_e4m3fn, jnp.float8_e4m3fn, jnp.float8_e5m2)


class _ScaledArray(NamedTuple):
    """Float8 `values` that represent `values * scale`."""

    values: jax.Array
    scale: jax.Array

    def measure_maximum(self) -> jax.Array:
        """Returns the amax, read from the float8 values so the bfloat16 ones stay unmaterialized.

        Flax's own matmul reads the latter, which doubles the memory traffic between matmuls.
        """
        maximum = jnp.abs(jax.lax.optimization_barrier(self.values).astype(jnp.float32)).max()
        is_clipped = maximum >= fp8_ops.get_fp8_max(self.values.dtype, jnp.float32)
        return maximum * self.scale * jnp.where(is_clipped, _GROWTH_AFTER_CLIPPING, 1)


def compute_matmul(x: jax.Array, kernel: jax.Array, scales: Sequence[jax.Array]) -> jax.Array:
    """Multiplies `[..., in]` by `[in, ...]` into bfloat16, with e4m3 operands and e5m2 gradients.

    `kernel` may stack several layers. `scales` has an entry for each, and all entries receive the
    same observed maxima as their cotangent.
    """
    operands = (x.reshape(-1, x.shape[-1]), kernel)
    output = _compute_matmul(*(array.astype(jnp.bfloat16) for array in operands), jnp.stack(scales))
    return output.reshape(*x.shape[:-1], *kernel.shape[1:])


def _quantize_operand(array: jax.Array, scales_N3: jax.Array, operand_index: int) -> _ScaledArray:
    """Casts `array` to float8. `operand_index` is 0, 1 or 2 for input, kernel or gradient."""
    scale = scales_N3[:, operand_index].max()
    return _ScaledArray(fp8_ops.quantize(array, _DTYPES[operand_index], scale, jnp.float32), scale)


def _contract_operands(
    left: _ScaledArray,
    right: _ScaledArray,
    axes: tuple[Sequence[int], Sequence[int]],
    precision: str,
) -> jax.Array:
    """A matmul that XLA rewrites to one cuBLASLt call. `highest` accumulates in full float32."""
    output = jax.lax.dot_general(
        left.values, right.values, (axes, ((), ())), precision, preferred_element_type=jnp.bfloat16
    )
    return fp8_ops.dequantize(output, jnp.bfloat16, left.scale * right.scale)


@jax.custom_vjp
def _compute_matmul(x_TI: jax.Array, kernel: jax.Array, scales_N3: jax.Array) -> jax.Array:
    return _forward(x_TI, kernel, scales_N3)[0]


def _forward(x_TI: jax.Array, kernel: jax.Array, scales_N3: jax.Array) -> tuple[jax.Array, Any]:
    inputs, weights = _quantize_operand(x_TI, scales_N3, 0), _quantize_operand(kernel, scales_N3, 1)
    return _contract_operands(inputs, weights, ([1], [0]), "default"), (inputs, weights, scales_N3)


def _backward(residuals: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
    inputs, weights, scales_N3 = residuals
    gradients = _quantize_operand(cotangent, scales_N3, 2)
    observed = jnp.stack([scaled.measure_maximum() for scaled in (inputs, weights, gradients)])
    output_axes = list(range(1, cotangent.ndim))
    return (
        _contract_operands(gradients, weights, (output_axes, output_axes), "highest"),
        _contract_operands(inputs, gradients, ([0], [0]), "highest"),
        jnp.broadcast_to(observed, scales_N3.shape),
    )


_compute_matmul.defvjp(_forward, _backward)


def create_histories(params: Mapping[str, Any]) -> Arrays:
    """Returns empty amax histories `[3, steps]` for the block kernels of unstacked `params`."""
    names = (name.removesuffix("kernel") for name in params if is_block_kernel(name))
    return {name + SCALES: jnp.zeros((3, _HISTORY_LENGTH)) for name in names}


def compute_scales(histories: Arrays) -> Arrays:
    """Returns the scale entries to add to the weights: powers of 2, so scaling adds no error."""
    limits = jnp.stack([fp8_ops.get_fp8_max(dtype, jnp.float32) for dtype in _DTYPES])

    def compute_scale(history: jax.Array) -> jax.Array:
        maxima = jnp.where(history.any(axis=-1), history.max(axis=-1), jnp.array(_INITIAL_MAXIMA))
        return jnp.ldexp(1.0, jnp.frexp(_HEADROOM * maxima / limits)[1])

    return jax.tree.map(compute_scale, histories)


def record_maxima(histories: Arrays, observed: Arrays) -> Arrays:
    """Returns `histories` with one step's `observed` maxima appended and the oldest dropped."""
    return {
        name: jnp.concatenate([history[..., 1:], observed[name][..., None]], axis=-1)
        for name, history in histories.items()
    }
