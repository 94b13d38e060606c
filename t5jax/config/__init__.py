"""The configuration of a run: parsing, validation, merging with a checkpoint, and serialization.

This package reads no data and accesses no device; `t5jax.setup` does both.
"""
