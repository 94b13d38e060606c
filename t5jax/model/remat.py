"""Rematerialization: which activations a block saves for the backward pass."""

from collections.abc import Callable
from typing import Any

import jax

from t5jax.model.config import ComputeConfig, Remat
from t5jax.parallel.mesh import get_mesh_shape

ATTENTION_RESIDUAL_NAME = "attention"
"""The `checkpoint_name` of the attention results that are expensive to recompute."""

_SAVE_WEIGHT_MATMULS = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
POLICIES = {
    "none": jax.checkpoint_policies.save_from_both_policies(
        _SAVE_WEIGHT_MATMULS, jax.checkpoint_policies.save_only_these_names(ATTENTION_RESIDUAL_NAME)
    ),
    "products": _SAVE_WEIGHT_MATMULS,
    "full": jax.checkpoint_policies.nothing_saveable,
}


def select_policy(remat: Remat, in_scan: bool, fsdp: int) -> Remat | None:
    """Returns the key in `POLICIES` to apply to each block, or None for no `jax.checkpoint`.

    Even `none` needs a policy in a scan, where XLA would save every cheap intermediate, and with
    `fsdp > 1`, where it would save every all-gathered weight.
    """
    return remat if remat != "none" or in_scan or fsdp > 1 else None


def apply_remat(
    function: Callable[..., Any], compute: ComputeConfig, in_scan: bool
) -> Callable[..., Any]:
    """Wraps `function` in `jax.checkpoint`, if `select_policy` returns a policy."""
    policy = select_policy(compute.remat, in_scan, get_mesh_shape(compute.mesh).fsdp)
    if policy is None:
        return function
    return jax.checkpoint(function, policy=POLICIES[policy], prevent_cse=not in_scan)
