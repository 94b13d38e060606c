"""Compiles a train step for virtual devices, without weights, and prints per-device memory.

python -m tests.compile_large HARDWARE GIN_FILE... [NAME=VALUE...]
"""

import dataclasses
import json
import re
import sys

import jax

from t5jax.config.parsing import load_config
from t5jax.model.ops.kernels import REFERENCE_KERNEL
from t5jax.parallel import platform
from t5jax.parallel.device_info import DeviceInfo
from t5jax.setup.execution import make_trainer
from t5jax.setup.workload import estimate_workload, resolve_without_data


def main(name, *arguments):
    device_info = DeviceInfo.from_name(name)
    jax.config.update("jax_num_cpu_devices", device_info.device_count)
    platform.configure_process()
    files = [argument for argument in arguments if "=" not in argument]
    config = load_config(files, [argument for argument in arguments if "=" in argument])
    workload, hardware = estimate_workload(config), config.hardware
    resolved = resolve_without_data(config, workload, device_info)
    cpu_hardware = dataclasses.replace(resolved.hardware, attention=REFERENCE_KERNEL)
    trainer = make_trainer(dataclasses.replace(resolved, hardware=cpu_hardware))
    compiled = trainer.compile_train_step(workload.batch_size, workload.lengths)
    analysis = compiled.memory_analysis()
    plan = hardware.choose_execution_plan(workload, device_info)
    # Without the leading 1 that is one device's shard of the replica axis.
    shapes = set(re.findall(r"\b(?:f32|bf16)\[(?:1,)?([\d,]+)\]", compiled.as_text()))
    state_arrays = jax.tree.leaves(trainer.state_shapes)
    report = {
        "execution_plan": str(plan),
        "estimated_bytes": workload.estimate_memory(plan, "cpu")._asdict(),
        "compiled_bytes": analysis.argument_size_in_bytes + analysis.temp_size_in_bytes,
        "aliased_fraction": analysis.alias_size_in_bytes / analysis.argument_size_in_bytes,
        "allocated_bytes": sum(array.nbytes for array in jax.live_arrays()),
        "max_replicated_size": max(
            array.size for array in state_arrays if array.sharding.is_fully_replicated
        ),
        "shapes": [[int(size) for size in shape.split(",")] for shape in shapes],
        "weights": {name: weight.shape for name, weight in trainer.state_shapes.params.items()},
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
