"""Validates and times fused attention kernels on the device, before a run uses one."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import logging
import timeit
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax

from t5jax import model
from t5jax.errors import TransientError, get_first_line
from t5jax.model import AttentionKernel, ComputeConfig, ModelConfig
from t5jax.model.masks import SegmentMask
from t5jax.model.ops.dot_product_attention import compute_sequence_attention, prepare_bias
from t5jax.model.ops.kernels import REFERENCE_KERNEL, list_candidates
from t5jax.model.position_bias import PositionBias
from t5jax.parallel import distributed, platform
from t5jax.parallel.compiler_options import get_compiler_options
from t5jax.parallel.device_info import DeviceInfo
from t5jax.planning.cost import Workload
from t5jax.training.execution_plan import ExecutionPlan

log = logging.getLogger(__name__)

_MAX_RELATIVE_ERROR = 0.03  # Bfloat16 rounding gives under 0.01.
_TIMEOUT_SECONDS = 60
_MAX_RELATIVE_SECONDS = 1.05  # Allows for timing noise.
_MAX_SCORE_COUNT = 1 << 27  # Bounds the reference's memory, but still saturates the device.


class Site(NamedTuple):
    """One attention call site of a model, with its per-device shapes."""

    layer_count: int
    row_count: int
    head_count: int
    query_length: int
    key_length: int
    is_cross: bool = False
    is_causal: bool = False


class KernelCheckResult(NamedTuple):
    """The result of checking one kernel.

    Attributes:
        failure: why the kernel cannot be used, or None if it passed.
        relative_seconds: its run time as a fraction of plain attention's.
        is_fatal: whether the failure leaves the device unusable for the rest of the process.
    """

    failure: str | None = None
    relative_seconds: float = 1.0
    is_fatal: bool = False


def choose_attention(
    workload: Workload,
    plan: ExecutionPlan,
    device_info: DeviceInfo,
    requested: AttentionKernel | None,
) -> AttentionKernel:
    """Collective. Returns the fastest kernel that matches plain attention's values and gradients.

    Args:
        requested: a kernel from the settings or from a resumed run. It is kept if it matches,
            whatever its speed.

    Raises:
        TransientError: if a kernel leaves the device unusable.
    """
    if requested == REFERENCE_KERNEL:
        return requested
    sites = list_sites(workload, plan)

    def check_on_all_hosts(kernel: AttentionKernel) -> KernelCheckResult:
        local_result = _check_with_cache(kernel, workload.model, sites, device_info)
        results = [KernelCheckResult(*fields) for fields in distributed.gather_values(local_result)]
        result = next((result for result in results if result.failure), results[0])
        if result.failure:
            log.warning("The attention kernel %s is not used: %s", kernel, result.failure)
        return result

    if plan.precision == "float32":
        if requested:
            log.warning(
                "The attention kernel %s is not used: it does not support float32.", requested
            )
        return REFERENCE_KERNEL
    if requested and not check_on_all_hosts(requested).failure:
        return requested
    for group in list_candidates(device_info, workload.model.d_kv):
        results = {kernel: check_on_all_hosts(kernel) for kernel in group if kernel != requested}
        seconds = {
            kernel: result.relative_seconds
            for kernel, result in results.items()
            if not result.failure
        }
        for kernel, relative in seconds.items():
            log.info("The attention kernel %s takes %.2fx the time of plain.", kernel, relative)
        if seconds and min(seconds.values()) < _MAX_RELATIVE_SECONDS:
            return min(seconds, key=seconds.__getitem__)
    return REFERENCE_KERNEL


def list_sites(workload: Workload, plan: ExecutionPlan) -> list[Site]:
    """Returns the self-attention site of each stack, and the cross-attention site if any."""
    head_count = workload.model.num_heads // plan.mesh.tensor
    max_length = max(stack.length for stack in workload.stacks)
    row_count = min(
        plan.microbatch_size // plan.mesh.data_parallel_size,
        max(2, _MAX_SCORE_COUNT // (head_count * max_length**2)),
    )
    sites = []
    for role, (depth, length, cross_length) in zip(
        workload.model.roles, workload.stacks, strict=True
    ):
        is_decoder = role == "decoder"
        sites.append(Site(depth, row_count, head_count, length, length, is_causal=is_decoder))
        if cross_length:
            sites.append(Site(depth, row_count, head_count, length, cross_length, is_cross=True))
    return sites


def check_kernel(
    kernel: AttentionKernel, config: ModelConfig, sites: list[Site], device_info: DeviceInfo
) -> KernelCheckResult:
    """Runs `kernel` and plain attention forward and backward at each of `sites`."""
    options = dict(get_compiler_options(device_info, deterministic=True))
    arguments = {site: generate_arguments(config, site) for site in sites}

    def compile_site(name: AttentionKernel, site: Site) -> Callable[[], Any]:
        compute = ComputeConfig(precision="bfloat16", attention=name, platform=device_info.platform)
        function = jax.jit(functools.partial(differentiate_site, config, compute, site))
        compiled = function.lower(*arguments[site]).compile(options)
        return lambda: jax.block_until_ready(compiled(*arguments[site]))

    with ThreadPoolExecutor() as pool:
        pairs = [
            [pool.submit(compile_site, name, site) for name in (kernel, REFERENCE_KERNEL)]
            for site in sites
        ]
    seconds = np.zeros(2)
    for site, (candidate, reference) in zip(sites, pairs, strict=True):
        expected = reference.result()()
        try:
            actual, repeated = (_run_with_timeout(candidate.result()) for _ in range(2))
        except Exception as error:  # A library may raise anything on an unsupported device.
            failure = f"it cannot run ({type(error).__name__}: {get_first_line(error)})"
            is_fatal = isinstance(error, TimeoutError) or not _can_run(reference.result())
            return KernelCheckResult(failure, is_fatal=is_fatal)
        error_norm = compute_relative_error(actual, expected)
        if not error_norm < _MAX_RELATIVE_ERROR:  # Also true for NaN.
            return KernelCheckResult(f"its relative error is {error_norm:.2g} at {site}.")
        if compute_relative_error(repeated, actual):
            return KernelCheckResult(f"its results differ between calls at {site}.")
        for index, run in enumerate((candidate.result(), reference.result())):
            seconds[index] += site.layer_count * min(timeit.repeat(run, number=1, repeat=10))
    return KernelCheckResult(None, float(seconds[0] / seconds[1]))


def _run_with_timeout(run: Callable[[], Any]) -> Any:
    """Returns `run()`. A deadlocked kernel cannot be interrupted, so its thread is abandoned."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(run)
    pool.shutdown(wait=False)
    if not wait([future], _TIMEOUT_SECONDS).done:
        raise TimeoutError(f"no result after {_TIMEOUT_SECONDS} seconds")
    return future.result()


def _can_run(run: Callable[[], Any]) -> bool:
    """Returns False after an invalid memory access, which makes a GPU unusable in this process."""
    try:
        run()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _check_with_cache(
    kernel: AttentionKernel, config: ModelConfig, sites: list[Site], device_info: DeviceInfo
) -> KernelCheckResult:
    """Runs `check_kernel`. A pass or a fatal failure is cached by device, libraries and source.

    Raises:
        TransientError: on a fatal failure. The next process skips the kernel.
    """
    sources = sorted(Path(model.__file__).parent.rglob("*.py"))
    packages = sorted(
        f"{package.name}=={package.version}"
        for package in importlib.metadata.distributions()
        if (package.name or "").startswith(("jax", "nvidia", "tokamax", "libtpu"))
    )
    driver = jax.extend.backend.get_backend().platform_version
    key = repr((kernel, config, sites, device_info.device_kind, driver, packages)).encode()
    digest = hashlib.sha256(b"".join([key, *map(Path.read_bytes, sources)])).hexdigest()
    path = platform.get_cache_directory() / "kernel_checks" / f"{digest}.json"
    with contextlib.suppress(OSError, ValueError):  # A truncated file is a cache miss.
        return KernelCheckResult(*json.loads(path.read_text()))
    log.info("Checking the attention kernel %s on %s.", kernel, device_info.device_kind)
    result = check_kernel(kernel, config, sites, device_info)
    if result.is_fatal or not result.failure:
        try:
            # Several processes of one node may finish at once, so each has its own temp file.
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(f".{uuid.uuid4()}")
            temporary_path.write_text(json.dumps(result))
            temporary_path.replace(path)
        except OSError as error:
            log.info("The result of the check is not cached: %s", error)
    if result.is_fatal:
        raise TransientError(
            f"The attention kernel {kernel} made the device unusable: {result.failure}. Run "
            "the same command again to train without it, or set Hardware.attention = 'plain'."
        )
    return result


def generate_arguments(config: ModelConfig, site: Site) -> tuple[Any, ...]:
    """Returns random projections, bias table, mask and cotangent for `site`.

    Odd rows are packed and padded.
    """
    rng = np.random.default_rng(0)

    def draw_normal(*shape: int, scale: float = 1.0) -> jax.Array:
        values = rng.standard_normal(shape, np.float32) * scale
        return jnp.asarray(values.astype(jnp.bfloat16))

    def draw_segments(length: int) -> np.ndarray:
        ends = np.ceil(rng.dirichlet([8, 8, 8, 2], site.row_count).cumsum(axis=1)[:, :3] * length)
        segments = (1 + (np.arange(length)[:, None] >= ends[:, None]).sum(axis=-1)) % 4
        return np.where(np.arange(site.row_count)[:, None] % 2, segments, 1).astype(np.int32)

    query_segments = key_segments = draw_segments(site.query_length)
    head_shape, scale = (site.head_count, config.d_kv), config.d_kv**-0.25
    shapes = [(site.query_length, 3)]
    if site.is_cross:
        shapes = [(site.query_length, 1), (site.key_length, 2)]
        key_segments = draw_segments(site.key_length)
        query_segments *= query_segments <= key_segments.max(axis=1, keepdims=True)
    last_keys = jnp.arange(site.query_length)[None] if site.is_causal else None
    return (
        [draw_normal(site.row_count, *shape, *head_shape, scale=scale) for shape in shapes],
        draw_normal(site.head_count, config.position_buckets).astype(jnp.float32),
        SegmentMask(jnp.asarray(query_segments), jnp.asarray(key_segments), last_keys),
        draw_normal(site.row_count, site.query_length, *head_shape),
    )


def differentiate_site(
    config: ModelConfig,
    compute: ComputeConfig,
    site: Site,
    projections: list[jax.Array],
    table: jax.Array,
    mask: SegmentMask,
    cotangent: jax.Array,
) -> list[jax.Array]:
    """Returns the output, zeroed at padding, and the bias, query, key and value gradients."""
    position_bias = PositionBias(dataclasses.replace(config, num_heads=len(table)), site.is_causal)

    def compute_attention(projections: list[jax.Array], table: jax.Array) -> jax.Array:
        by_offset: Any = position_bias.apply({"params": {"rel_embedding": table}}, site.key_length)
        bias = None if site.is_cross else prepare_bias(by_offset, compute)
        attended_BTHK = compute_sequence_attention(projections, mask, bias, compute)
        return attended_BTHK * (mask.query_segments_BT > 0)[:, :, None, None]

    values, vjp_function = jax.vjp(compute_attention, projections, table)
    projection_gradients, table_gradient = vjp_function(cotangent)
    return [
        values,
        table_gradient,
        *(part for gradient in projection_gradients for part in jnp.unstack(gradient, axis=2)),
    ]


def compute_relative_error(actual: list[jax.Array], expected: list[jax.Array]) -> float:
    """Returns the largest relative L2 error over the arrays, or NaN if any contains a NaN."""
    pairs = np.array(jax.device_get(_compute_norms(actual, expected)))
    return float(np.max(pairs[:, 0] / np.maximum(pairs[:, 1], 1e-6)))


@jax.jit
def _compute_norms(actual: list[jax.Array], expected: list[jax.Array]) -> Any:
    pairs = optax.tree.cast(list(zip(actual, expected, strict=True)), jnp.float32)
    return [(optax.tree.norm(a - b), optax.tree.norm(b)) for a, b in pairs]
