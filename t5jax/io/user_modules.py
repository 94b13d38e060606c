"""Loading the user's Python modules, by name or by path."""

import functools
import importlib
import os
import runpy
import sys
import traceback
from typing import Any

from t5jax.errors import UserError


def load_module(module: str) -> dict[str, Any]:
    """Returns the globals of `module`. Raises `UserError` if executing it fails.

    `module` is a `.py` path, or an import name that is also searched in the working directory.
    """
    sys.path.append(os.getcwd())
    try:
        if module.endswith(".py"):
            return runpy.run_path(module)
        return vars(importlib.import_module(module))
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [
            frame
            for frame in frames
            if frame.name == "<module>" and "site-packages" not in frame.filename
        ]
        location = (
            f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
        )
        is_t5_missing = isinstance(error, ModuleNotFoundError) and error.name == "t5"
        advice = ". Install it with `pip install --no-deps t5 babel`." if is_t5_missing else ""
        raise UserError(
            f"The module {module} failed{location}: {type(error).__name__}: {error}{advice}"
        ) from error


@functools.cache
def load_function(name: str) -> Any:
    """Returns the callable that `name` specifies as `module:function` or `file.py:function`."""
    module, _, function_name = name.rpartition(":")
    function = load_module(module).get(function_name) if module else None
    if not callable(function):
        raise UserError(f"There is no function {name}. Write module:function or file.py:function.")
    return function
