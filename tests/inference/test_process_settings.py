"""Only `t5jax.tune_process` changes the settings of the caller's process."""

import json
import os
import subprocess
import sys

from tests import support

SCRIPT = """
import gc, json, os, sys
import jax, t5jax

def get_settings():
    return [
        gc.get_threshold(),
        jax.config.read("jax_cpu_enable_async_dispatch"),
        jax.config.jax_compilation_cache_dir,
        os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"),
    ]

initial = get_settings()
t5jax.load(sys.argv[1])
loaded = get_settings()
t5jax.tune_process()
print(json.dumps([initial, loaded, get_settings()]))
"""


def test_load_changes_no_setting_and_tune_process_changes_all():
    environment = {k: v for k, v in os.environ.items() if not k.endswith("MEM_FRACTION")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-c", SCRIPT, support.ROOT / "tests" / "fixtures" / "format_1"]
    output = subprocess.check_output(command, env=environment, cwd=support.ROOT, timeout=300)
    initial, loaded, tuned = json.loads(output)
    assert loaded == initial
    assert all(before != after for before, after in zip(initial, tuned, strict=True))
