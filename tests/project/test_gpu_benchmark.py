"""`python -m benchmarks.gpu` at tiny sizes on the CPU, and its parsing of a GPU's trace."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks.gpu import kernel_profile
from tests import support


def run_benchmark(output_directory, *flags):
    peers = Path(os.environ.get("T5JAX_PEERS", support.ROOT / ".venv-peers"))
    if not peers.exists():
        pytest.skip("Transformers is not installed; `make peers` installs it")
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--no-compile", "--timeout=1500"]
    command += [f"--peers={peers}", f"--output-directory={output_directory}", *flags]
    process = subprocess.run(command, capture_output=True, text=True, cwd=support.ROOT)
    assert "Summary" in process.stdout, process.stderr
    return process, json.loads((output_directory / "results.json").read_text())["cases"]


@pytest.mark.slow
@pytest.mark.usefixtures("test_data_root")
def test_every_part_passes_at_a_tiny_size(tmp_path):
    title_pattern = "golden|resume bfloat16|text|step.*(bfloat16|sdpa)|beam 1: .*(bfloat16|static)"
    process, results = run_benchmark(tmp_path, f"--only={title_pattern}")
    assert process.returncode == 0, process.stdout
    assert [result["status"] for result in results.values()] == ["passed"] * 7, process.stdout

    t5jax_result = results["step tiny 16 x 32/16: t5jax bfloat16"]
    peer_result = results["step tiny 16 x 32/16: Transformers sdpa"]
    assert t5jax_result["tokens_per_second"] == pytest.approx(
        16 * (32 + 16) / t5jax_result["seconds"]
    )
    assert t5jax_result["ratio_to_best_peer"] == pytest.approx(
        peer_result["seconds"] / t5jax_result["seconds"]
    )
    token_counts = [result["token_count"] for title, result in results.items() if "beam" in title]
    assert token_counts == [16 * 16] * 2
    profiles = (tmp_path / "profiles.txt").read_text()
    assert profiles.count("By kernel") == 2
    assert "transpose(jvp(" in profiles


@pytest.mark.slow
def test_a_failing_case_sets_the_exit_status_and_keeps_the_other_results(tmp_path):
    flags = ["step", "--only=bfloat16|eager", "--gin.MICROBATCH_SIZE=3"]
    process, results = run_benchmark(tmp_path, *flags)
    assert process.returncode == 1
    assert "MICROBATCH_SIZE 3" in results["step tiny 16 x 32/16: t5jax bfloat16"]["detail"]
    assert results["step tiny 16 x 32/16: Transformers eager"]["tokens_per_second"] > 0


def test_a_gpu_profile_counts_each_kernel_of_the_step_once():
    kernels = ["nvjet_tst_128x256", "loop_add_fusion_1", "loop_add_fusion_22", "flash_fprop"]

    def format_event(kernel_id, module):
        return f"""events {{ metadata_id: {kernel_id} duration_ps: {kernel_id * 2 * 10**9}
            stats {{ metadata_id: 1 str_value: "{module}" }}
            stats {{ metadata_id: 2 str_value: "op.{kernel_id}" }} }}"""

    events = " ".join(format_event(kernel_id, "jit__step") for kernel_id in (1, 2, 3, 4))
    metadata = " ".join(
        f'event_metadata {{ key: {kernel_id} value {{ id: {kernel_id} name: "{name}" }} }}'
        for kernel_id, name in enumerate(kernels, 1)
    )
    trace = jax.profiler.ProfileData.from_text_proto(f"""planes {{ name: "/device:GPU:0"
        lines {{ name: "Stream #13(Compute)" {events} {format_event(1, "jit_init")} }}
        lines {{ name: "XLA Ops" {events} }} {metadata}
        stat_metadata {{ key: 1 value {{ id: 1 name: "hlo_module" }} }}
        stat_metadata {{ key: 2 value {{ id: 2 name: "hlo_op" }} }} }}""")
    hlo_text = """HloModule jit__step, is_scheduled=true
      %op.1 = bf16[8] custom-call(), metadata={op_name="jit(_step)/layers_3/mlp/dot_general"}"""

    launches = list(kernel_profile.read_launches(trace, hlo_text))
    profile = kernel_profile.format_profile(launches, 2, hlo_text)
    rows = [" ".join(line.split()) for line in profile.splitlines()]
    assert "10.000 2 100.0% total" in rows
    assert "5.000 1 50.0% loop_add_fusion" in rows
    fractions = {row.split()[-1]: row.split()[-2] for row in rows if "%" in row}
    assert (fractions["matmul"], fractions["attention"], fractions["other"]) == (
        "10.0%",
        "40.0%",
        "50.0%",
    )
    assert fractions["[nvjet_tst_128x256]"] == "layers_N/mlp/dot_general"
