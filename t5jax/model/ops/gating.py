"""Gated GELU of a fused projection, written so that XLA emits one kernel for each pass.

Shape suffixes: see `t5jax.model`.
"""

import math

import jax
import jax.numpy as jnp

# The tanh form of GELU is x * sigmoid(_LINEAR_COEFFICIENT * x + _CUBIC_COEFFICIENT * x ** 3).
_LINEAR_COEFFICIENT = 2 * math.sqrt(2 / math.pi)
_CUBIC_COEFFICIENT = 0.044715 * _LINEAR_COEFFICIENT


@jax.custom_vjp
def apply_gated_gelu(x_BT2F: jax.Array) -> jax.Array:
    """Returns `gelu(x[:, :, 0]) * x[:, :, 1]`. The only residual is `x_BT2F`."""
    gates_BTF, values_BTF = (x.astype(jnp.float32) for x in jnp.unstack(x_BT2F, axis=2))
    return (jax.nn.gelu(gates_BTF, approximate=True) * values_BTF).astype(x_BT2F.dtype)


def _backward(x_BT2F: jax.Array, cotangent_BTF: jax.Array) -> tuple[jax.Array]:
    # XLA would materialize any shared transcendental. So the barrier prevents sharing with the
    # forward pass, and one gradient uses the sigmoid form where the other uses tanh.
    x_BT2F, cotangent_BTF = jax.lax.optimization_barrier((x_BT2F, cotangent_BTF))
    gates, values = (x.astype(jnp.float32) for x in jnp.unstack(x_BT2F, axis=2))
    sigmoid = jax.nn.sigmoid(gates * (_LINEAR_COEFFICIENT + _CUBIC_COEFFICIENT * gates**2))
    derivative = sigmoid * (
        1 + gates * (1 - sigmoid) * (_LINEAR_COEFFICIENT + 3 * _CUBIC_COEFFICIENT * gates**2)
    )
    partials = values * derivative, jax.nn.gelu(gates, approximate=True)
    return (jnp.stack([(cotangent_BTF * x).astype(x_BT2F.dtype) for x in partials], axis=2),)


apply_gated_gelu.defvjp(lambda x_BT2F: (apply_gated_gelu(x_BT2F), x_BT2F), _backward)
