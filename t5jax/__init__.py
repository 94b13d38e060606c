"""Pretrain, fine-tune and evaluate T5 and mT5 on JAX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from t5jax.api import load, tune_process

__version__ = "0.3.0"

__all__ = ["load", "tune_process"]


def __getattr__(name: str) -> Any:
    """Imports the API lazily: it imports JAX, which would slow down `t5jax --help`."""
    if name in __all__:
        from t5jax import api

        return getattr(api, name)
    raise AttributeError(f"module 't5jax' has no attribute {name!r}")
