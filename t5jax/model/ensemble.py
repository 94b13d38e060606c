"""An ensemble of models, whose logits are the mean of its members' logits.

Shape suffixes: see `t5jax.model`.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from t5jax.model.config import ComputeConfig, ModelConfig
from t5jax.model.inputs import ModelBatch, Tokens
from t5jax.model.kv_cache import DecodeBatch, KVCache, StepTokens
from t5jax.model.transformer import Model, Params


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """Implements `Model`'s inference methods. `params` has one entry for each member.

    Its hidden states are those of its members, concatenated along the last axis. Its cache has the
    layers of all members, which share the page tables.
    """

    members: tuple[Model, ...]

    @property
    def config(self) -> ModelConfig:
        """The first member's `ModelConfig`."""
        return self.members[0].config

    @property
    def compute(self) -> ComputeConfig:
        """The first member's `ComputeConfig`."""
        return self.members[0].compute

    def compute_states(self, params: tuple[Params, ...], batch: ModelBatch) -> jax.Array:
        """Returns the members' concatenated `Model.compute_states`."""
        states = [
            member.compute_states(member_params, batch)
            for member, member_params in self._zip_members(params)
        ]
        return jnp.concatenate(states, -1)

    @property
    def input_padding(self) -> int:
        """The largest `Model.input_padding` of the members."""
        return max(member.input_padding for member in self.members)

    @property
    def cache_entry_bytes(self) -> int:
        """The sum of the members' `Model.cache_entry_bytes`."""
        return sum(member.cache_entry_bytes for member in self.members)

    def init_cache(self, page_count: int, page_size: int) -> KVCache:
        """Returns the members' concatenated `Model.init_cache`."""
        return sum((member.init_cache(page_count, page_size) for member in self.members), ())

    def compute_input_entries(self, params: tuple[Params, ...], inputs: Tokens) -> KVCache:
        """Returns the members' concatenated `Model.compute_input_entries`."""
        entries = (
            member.compute_input_entries(member_params, inputs)
            for member, member_params in self._zip_members(params)
        )
        return sum(entries, ())

    def decode_step(
        self, params: tuple[Params, ...], cache: KVCache, batch: DecodeBatch, tokens: StepTokens
    ) -> tuple[jax.Array, KVCache]:
        """Applies `Model.decode_step` to each member, and concatenates the results."""
        layers, results = iter(cache), []
        for member, member_params in self._zip_members(params):
            member_cache = tuple(itertools.islice(layers, member.config.get_layer_count("decoder")))
            results.append(member.decode_step(member_params, member_cache, batch, tokens))
        states, caches = zip(*results, strict=True)
        return jnp.concatenate(states, -1), sum(caches, ())

    def compute_logits(self, params: tuple[Params, ...], states: jax.Array) -> jax.Array:
        """Returns the mean of the members' logits `[..., V]` for the concatenated `states`."""
        ends = list(itertools.accumulate(member.config.d_model for member in self.members))
        split_states = jnp.split(states, ends[:-1], -1)
        member_logits = [
            member.compute_logits(member_params, member_states)
            for member, member_params, member_states in self._zip_members(params, split_states)
        ]
        # Members may differ in their number of padding embedding rows, which are never generated.
        vocab_size = min(logits.shape[-1] for logits in member_logits)
        return jnp.stack([logits[..., :vocab_size] for logits in member_logits]).mean(axis=0)

    def _zip_members(self, *per_member_values: Any) -> Iterator[tuple[Any, ...]]:
        return zip(self.members, *per_member_values, strict=True)
