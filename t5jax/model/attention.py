"""Multi-head attention, for full sequences and for cached decoding.

Shape suffixes: see `t5jax.model`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from t5jax.model.config import ComputeConfig, ModelConfig
from t5jax.model.layers import Dense, Dropout, apply_fused_projection
from t5jax.model.masks import SegmentMask
from t5jax.model.ops.dot_product_attention import Bias, compute_sequence_attention
from t5jax.model.ops.paged_attention import CacheEntries, PageReads, attend_to_pages, write_entries

Mask = SegmentMask | PageReads
"""The keys that queries attend to: in full sequences, or in the cache during decoding."""


class Attention(nn.Module):
    """Self-attention or cross-attention, with its four projections."""

    config: ModelConfig
    compute: ComputeConfig

    def setup(self) -> None:
        config, normal = self.config, nn.initializers.normal
        inner_size = config.num_heads * config.d_kv

        def make_projection(features: int, fan_in: int) -> Dense:
            return Dense(features, self.compute, normal(fan_in**-0.5), config.lora_rank)

        # T5 folds the usual 1 / sqrt(K) scaling of the scores into the query initializer.
        self.query = make_projection(inner_size, config.d_model * config.d_kv)
        self.key = make_projection(inner_size, config.d_model)
        self.value = make_projection(inner_size, config.d_model)
        self.out = make_projection(config.d_model, inner_size)
        self.dropout = Dropout(self.compute, shared_axis=3)

    def __call__(
        self,
        x_BTD: jax.Array,
        source_BSD: jax.Array | None,
        mask: Mask,
        bias: Bias,
        seeds_B2: jax.Array | None,
        cache: CacheEntries | None = None,
        write_indices_BT: jax.Array | None = None,
    ) -> tuple[jax.Array, CacheEntries]:
        """Attends from `x_BTD` to `source_BSD`.

        Args:
            x_BTD: the input of the query projection.
            source_BSD: the input of the key and value projections: `x_BTD` itself in
                self-attention, or None if `cache` has all keys and values.
            mask: the keys that each query attends to.
            bias: the position bias of full sequences, or None.
            seeds_B2: each row's dropout seed, or None for no dropout.
            cache: the layer's pool of pages, during decoding.
            write_indices_BT: the entries of `cache` that take the new keys and values.

        Returns:
            The output `[B, T, D]`, and the updated `cache`, or else the new keys and values.
        """
        has_dropout = seeds_B2 is not None and self.compute.dropout_rate > 0
        projections = self._project_inputs(x_BTD, source_BSD, separate_values=has_dropout)
        queries_BTHK, *entries = (x for array in projections for x in jnp.unstack(array, axis=2))
        if isinstance(mask, SegmentMask):
            cache = CacheEntries(*entries)
            if has_dropout:
                # Dropping a key's attention weight for all queries equals dropping its value.
                values_BHSK = self.dropout(cache.values.swapaxes(1, 2), seeds_B2)
                projections[-1] = values_BHSK.swapaxes(1, 2)[:, :, None]
            attended_BTHK = compute_sequence_attention(projections, mask, bias, self.compute)
        else:
            assert cache is not None
            if write_indices_BT is not None:
                cache = write_entries(cache, CacheEntries(*entries), write_indices_BT, self.compute)
            attended_BTHK = attend_to_pages(queries_BTHK, cache, mask, self.compute)
        return self.out(attended_BTHK.reshape(*x_BTD.shape[:2], -1)), cache

    def _project_inputs(
        self, x_BTD: jax.Array, source_BSD: jax.Array | None, separate_values: bool
    ) -> list[jax.Array]:
        """Returns the queries, keys and values, in that order along N of `[B, L, N, H, K]` arrays.

        With `fuse_projections`, projections of the same input share one matmul and one array.
        `separate_values` keeps the values in an array of their own.
        """
        groups = [(x_BTD, [self.query])]
        if source_BSD is not None:
            for layer in (self.key, self.value):
                group_input, group_layers = groups[-1]
                is_separate = separate_values and layer is self.value
                if self.compute.fuse_projections and group_input is source_BSD and not is_separate:
                    group_layers.append(layer)
                else:
                    groups.append((source_BSD, [layer]))
        head_shape = self.config.num_heads, self.config.d_kv
        projections = []
        for x_BLD, layers in groups:
            projected = apply_fused_projection(layers, x_BLD)
            projected_BLNHK = projected.reshape(*x_BLD.shape[:2], len(layers), *head_shape)
            projections.append(
                self.compute.constrain_sharding(projected_BLNHK, None, None, "heads")
            )
        return projections
