"""The T5 model. Flax stays inside this package, which exposes functions and flat dictionaries.

An array's name ends in its shape, as in `logits_BTV`:

    B: batch rows                     D: model dimension (`d_model`)
    T: query (target) positions       F: feed-forward dimension (`d_ff`)
    S: key (input) positions          H: attention heads
    L: positions of any sequence      K: head dimension (`d_kv`)
    V: vocabulary (embedding rows)    N: beams of one input, or stacked projections

A digit is a dimension of that size. A module that uses other letters defines them.
"""

from typing import Any

from t5jax.model.config import ComputeConfig, ModelConfig, Precision, Remat
from t5jax.model.ensemble import Ensemble
from t5jax.model.inputs import NO_ID, ModelBatch, Tokens
from t5jax.model.kv_cache import DecodeBatch, KVCache, StepTokens
from t5jax.model.ops.kernels import AttentionKernel
from t5jax.model.ops.paged_attention import NO_PAGE
from t5jax.model.transformer import Model, Params

Network = Model | Ensemble
Weights = Any
"""A model's `Params`, or a tuple of them for an ensemble."""

__all__ = [
    "NO_ID",
    "NO_PAGE",
    "AttentionKernel",
    "ComputeConfig",
    "DecodeBatch",
    "Ensemble",
    "KVCache",
    "Model",
    "ModelBatch",
    "ModelConfig",
    "Network",
    "Params",
    "Precision",
    "Remat",
    "StepTokens",
    "Tokens",
    "Weights",
]
