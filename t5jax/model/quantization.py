"""Int8 quantization of kernels, from the weights alone, without calibration data.

Shape suffixes: T tokens, I input features, O output features.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

_EPSILON = 1e-6


class QuantizedKernel(NamedTuple):
    """An int8 kernel `[out, in]`, with one scale for each output channel.

    Attributes:
        values_OI: the int8 weights.
        scales_O: the scale of each row of `values_OI`.
        sums_O: the sum of each row of `values_OI`, which corrects for the inputs' zero point.
        smoothing_I: the factors by which inputs are divided and the weights were multiplied.
    """

    values_OI: jax.Array
    scales_O: jax.Array
    sums_O: jax.Array
    smoothing_I: jax.Array

    def multiply_inputs(
        self, x_TI: jax.Array, multiply: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> jax.Array:
        """Returns `x_TI` times the kernel, `[T, O]` in float32, by `multiply(int8_TI, int8_OI)`.

        Each token is quantized separately, so its result does not depend on the batch.
        """
        x_TI = x_TI / self.smoothing_I
        minimum, maximum = x_TI.min(axis=-1, keepdims=True), x_TI.max(axis=-1, keepdims=True)
        zero_point, scale = (maximum + minimum) / 2, jnp.maximum(maximum - minimum, 1e-30) / 254
        quantized_TI = jnp.round((x_TI - zero_point) / scale).clip(-127, 127).astype(jnp.int8)
        y_TO = multiply(quantized_TI, self.values_OI)
        return (y_TO * scale + zero_point * self.sums_O) * self.scales_O


@jax.jit(static_argnames="is_output")
def quantize_kernel(
    weight_OI: jax.Array, norm_scale_I: jax.Array | None, is_output: bool = False
) -> QuantizedKernel:
    """Quantizes a kernel to int8.

    Args:
        weight_OI: the float32 kernel, transposed.
        norm_scale_I: the scale of the norm whose output the kernel takes, if there is one. A few
            of a norm's output channels are outliers, which would leave the others few quantization
            levels, so each channel's magnitude is split evenly between inputs and weights.
        is_output: whether it is the output layer. The rows of that have a large common mean, which
            shifts all logits equally, and so is subtracted.
    """
    if is_output:
        weight_OI -= weight_OI.mean(axis=0)
    smoothing_I = jnp.ones(weight_OI.shape[1])
    if norm_scale_I is not None:
        smoothing_I = jnp.sqrt(
            (jnp.abs(norm_scale_I) + _EPSILON) / (weight_OI.std(axis=0) + _EPSILON)
        )
    weight_OI *= smoothing_I
    scales_O = jnp.maximum(jnp.abs(weight_OI).max(axis=-1), 1e-30) / 127
    values_OI = jnp.round(weight_OI / scales_O[:, None])
    return QuantizedKernel(
        values_OI.astype(jnp.int8), scales_O, values_OI.sum(axis=-1), smoothing_I
    )


def get_input_norm_name(kernel_name: str) -> str | None:
    """Returns the name of the norm scale that precedes the kernel `kernel_name`, or None."""
    *layer_path, sublayer, projection, _ = kernel_name.split("/")
    if projection in ("out", "wo"):
        return None
    if projection == "logits_dense":
        return "decoder/decoder_norm/scale"
    if sublayer == "encoder_decoder_attention":
        if projection != "query":
            return "encoder/encoder_norm/scale"
        sublayer = "cross_attention"
    return "/".join([*layer_path, f"pre_{sublayer}_layer_norm", "scale"])
