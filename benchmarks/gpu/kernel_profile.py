"""Device time by kernel, from a trace of JAX's profiler."""

import collections
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax

_OP_NAME = re.compile(r'^\s*(?:ROOT )?%?([\w.\-]+) = .*?metadata=\{[^}]*?op_name="([^"]*)"', re.M)
_MATMUL = re.compile(r"gemm|nvjet|cublas|cutlass|xmma|matmul|splitk|(?<![a-z])dot(?![a-z])", re.I)
_ATTENTION = re.compile("attention|flash|fmha|sdpa|mosaic", re.I)
_MAX_ROW_COUNT = 100


class KernelLaunch(NamedTuple):
    """`op_name` is JAX's name for the operation, with its scopes; it may be empty."""

    kernel: str
    op_name: str
    module: str
    nanoseconds: float


def profile_kernels(
    run_steps: Callable[[], int], temporary_directory: Path, hlo_text: str = ""
) -> str:
    """`run_steps` blocks, and returns its step count. `hlo_text` selects the program to report."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with jax.profiler.trace(temporary_directory, profiler_options=options):
        step_count = run_steps()
    trace = jax.profiler.ProfileData.from_file(str(next(temporary_directory.rglob("*.xplane.pb"))))
    return format_profile(list(read_launches(trace, hlo_text)), step_count, hlo_text)


def read_launches(trace: jax.profiler.ProfileData, hlo_text: str) -> Iterator[KernelLaunch]:
    """Yields a GPU's kernels from its stream lines, which other lines repeat, or a CPU's ops."""
    op_names = dict(_OP_NAME.findall(hlo_text))
    gpu_planes = [plane for plane in trace.planes if plane.name.startswith("/device:GPU")]
    for plane in gpu_planes or trace.planes:
        for line in plane.lines:
            if gpu_planes and not line.name.startswith("Stream"):
                continue
            for event in line.events:
                stats = dict(event.stats)
                if gpu_planes or "hlo_op" in stats:
                    op_name = op_names.get(stats.get("hlo_op")) or op_names.get(event.name)
                    op_name = op_name or str(stats.get("name", ""))
                    yield KernelLaunch(
                        event.name, op_name, stats.get("hlo_module", ""), event.duration_ns
                    )


def format_profile(launches: list[KernelLaunch], step_count: int, hlo_text: str) -> str:
    if module := re.match(r"HloModule ([\w.\-]+)", hlo_text):
        launches = [launch for launch in launches if launch.module == module[1]] or launches
    total = sum(launch.nanoseconds for launch in launches)
    if not total:
        return "The trace has no device events."

    def format_row(label: str, group: list[KernelLaunch]) -> str:
        nanoseconds = sum(launch.nanoseconds for launch in group)
        milliseconds, launch_count = nanoseconds / step_count / 1e6, len(group) / step_count
        return f"{milliseconds:10.3f}{launch_count:10.0f}{nanoseconds / total:8.1%}  {label}"

    lines = [f"{'ms/step':>10}{'launches':>10}{'time':>8}", format_row("total", launches)]
    groupings = {"category": _get_category, "kernel": _get_kernel, "operation": _get_operation}
    for heading, get_label in groupings.items():
        groups = collections.defaultdict(list)
        for launch in launches:
            groups[get_label(launch)].append(launch)
        rows = sorted(groups.items(), key=lambda row: -sum(launch.nanoseconds for launch in row[1]))
        if remainder := [launch for _, group in rows[_MAX_ROW_COUNT:] for launch in group]:
            rows[_MAX_ROW_COUNT:] = [("all others", remainder)]
        lines += [f"\nBy {heading}", *(format_row(*row) for row in rows)]
    return "\n".join(lines)


def _get_category(launch: KernelLaunch) -> str:
    """Attention means fused kernels; the matmuls of unfused attention count as matmul."""
    is_pallas_attention = "pallas_call" in launch.op_name and _ATTENTION.search(launch.op_name)
    if _ATTENTION.search(launch.kernel) or is_pallas_attention:
        return "attention"
    return "matmul" if _MATMUL.search(launch.kernel) else "other"


def _get_kernel(launch: KernelLaunch) -> str:
    return re.sub(r"([._]+\d+)+$", "", launch.kernel)[:100]


def _get_operation(launch: KernelLaunch) -> str:
    """The same operation in every layer has one label."""
    op_name = re.sub(r"^jit\(\w+\)/", "", re.sub(r"(?<=layers_)\d+", "N", launch.op_name))
    return f"{op_name or 'unnamed'}  [{_get_kernel(launch)[:50]}]"
