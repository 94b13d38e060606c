"""Benchmarks of t5jax against peer libraries. docs/performance.md describes the method."""
