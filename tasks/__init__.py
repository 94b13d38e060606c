"""The built-in tasks and mixtures, and the lookup of those that users register with SeqIO."""

from t5jax.tasks.registry import (
    create_builtin_entries,
    get_descriptions,
    import_modules,
    load_mixture,
    register,
)

__all__ = [
    "create_builtin_entries",
    "get_descriptions",
    "import_modules",
    "load_mixture",
    "register",
]
