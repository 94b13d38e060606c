"""The training step: `t5jax bench` against the fastest common configuration of Transformers."""

import functools
import json
from typing import Any, NamedTuple

from benchmarks.common import (
    BenchmarkContext,
    get_torch_settings,
    make_gin_flags,
    print_comparison,
    run_t5jax,
)
from t5jax.config.parsing import load_config
from t5jax.model import ModelConfig
from t5jax.setup.workload import estimate_workload


class StepCase(NamedTuple):
    """A model and a batch. `batch_size` is for a CPU; on an accelerator it is multiplied by 16."""

    size: str
    dropout: float
    batch_size: int = 8
    lengths: tuple[int, int] = (512, 114)

    def get_gin_files(self) -> list[str]:
        return ["gin/runs/pretrain.gin", f"gin/sizes/{self.size}.gin"]

    def get_bindings(self, batch_multiplier: int = 1) -> list[str]:
        lengths = dict(zip(("inputs", "targets"), self.lengths, strict=True))
        return [
            f"BATCH_SIZE={self.batch_size * batch_multiplier}",
            f"DROPOUT_RATE={self.dropout}",
            f"TASK_FEATURE_LENGTHS={lengths}",
        ]


CASES = {
    "T5-Small, dropout": StepCase("t5/small", 0.1),
    "T5-Small, no dropout": StepCase("t5/small", 0.0),
    "T5.1.1-Small, dropout": StepCase("t5_1_1/small", 0.1),
    "T5.1.1-Small, no dropout": StepCase("t5_1_1/small", 0.0),
    "T5-Base, dropout": StepCase("t5/base", 0.1, batch_size=4),
    "mT5-Small, no dropout": StepCase("mt5/small", 0.0, batch_size=4),
}


def run_benchmark(context: BenchmarkContext) -> None:
    setups_by_dropout: dict[float, list[tuple[str, bool]]] = {}
    initial_setups = [
        (attention, is_compiled)
        for attention, is_compiled in _PEER_SETUPS
        if context.use_torch_compile or not is_compiled
    ]
    for title, case in CASES.items():
        if context.is_selected(title):
            setups = setups_by_dropout.get(case.dropout, initial_setups)
            peer_rates = _compare_with_peer(context, title, case, setups)
            # Each setup takes minutes to compile, so later cases with this dropout use the fastest.
            setups_by_dropout[case.dropout] = [max(peer_rates, key=peer_rates.__getitem__)]
    if context.is_selected("memory"):
        small_case = next(iter(CASES.values()))
        for batch_size in (small_case.batch_size, 4 * small_case.batch_size):
            result = _measure_t5jax_step(small_case._replace(batch_size=batch_size), "--steps=1")
            row_count = batch_size * _get_batch_multiplier()
            gigabytes = result["peak_bytes"] / 1e9
            print(f"T5-Small's peak memory with {row_count} rows: {gigabytes:.2f} GB")


def run_large_benchmark(context: BenchmarkContext) -> None:
    """Times T5.1.1-Large, the size that published accelerator results use."""
    case = StepCase("t5_1_1/large", 0.0, batch_size=2, lengths=(512, 128))
    _compare_with_peer(context, "T5.1.1-Large, no dropout", case, [("sdpa", True)])


def compare_finetuning_methods(context: BenchmarkContext) -> None:
    """Times the step with all weights trainable, with adapters and with LoRA."""
    print("\nT5-Small's step by method")
    for method in ("all", "adapters", "lora"):
        result = _measure_t5jax_step(
            next(iter(CASES.values())), f"--gin_file=gin/methods/{method}.gin"
        )
        rate, peak_memory = result["tokens_per_second"], result["peak_bytes"] / 1e9
        print(f"  {method:10}{rate:10,.0f} tokens/s in {peak_memory:.1f} GB", flush=True)


# Transformers' attention implementation, and whether to use torch.compile.
_PEER_SETUPS = [("sdpa", False), ("sdpa", True), ("eager", True)]


def _compare_with_peer(
    context: BenchmarkContext, title: str, case: StepCase, setups: list[tuple[str, bool]]
) -> dict[tuple[str, bool], float]:
    """Prints a comparison, and returns the tokens per second of each of the peer's `setups`."""
    t5jax_result = _measure_t5jax_step(case)
    workload = estimate_workload(
        load_config(case.get_gin_files(), case.get_bindings(_get_batch_multiplier()))
    )
    peer_rates, rates_by_label = {}, {}
    for attention, is_compiled in setups:
        settings = {
            **get_torch_settings(),
            "config": make_transformers_config(workload.model, case.dropout),
            "attention": attention,
            "compile": is_compiled,
            "shape": (workload.batch_size, *workload.lengths),
        }
        result = context.run_peer("transformers_step.py", settings)
        peer_rates[attention, is_compiled] = (
            workload.batch_size * sum(workload.lengths) / result["seconds"]
        )
        suffix = ", compiled" if is_compiled else ""
        name = f"Transformers, {attention}{suffix}, {result['bytes'] / 1e9:.1f} GB"
        rates_by_label[name] = peer_rates[attention, is_compiled]
    print_comparison(
        f"{title}: {workload.batch_size} rows of {case.lengths}",
        t5jax_result["tokens_per_second"],
        rates_by_label,
    )
    print(
        f"  {t5jax_result['utilisation']:.0%} of the peak of "
        f"{t5jax_result['peak_flops'] / 1e9:,.0f} GFLOP/s, in "
        f"{get_torch_settings()['precision']} and {t5jax_result['peak_bytes'] / 1e9:.1f} GB",
        flush=True,
    )
    return peer_rates


def make_transformers_config(model: ModelConfig, dropout: float) -> dict[str, Any]:
    shared_fields = ("vocab_size", "d_model", "d_ff", "d_kv", "num_heads", "num_decoder_layers")
    return {
        **{name: getattr(model, name) for name in shared_fields},
        "num_layers": model.num_encoder_layers,
        "feed_forward_proj": model.feed_forward,
        "tie_word_embeddings": model.tie_logits,
        "dropout_rate": dropout,
    }


@functools.cache
def _get_batch_multiplier() -> int:
    return 1 if get_torch_settings()["device"] == "cpu" else 16


def _measure_t5jax_step(case: StepCase, *flags: str) -> dict[str, float]:
    case_flags = make_gin_flags(case.get_gin_files(), case.get_bindings(_get_batch_multiplier()))
    return json.loads(run_t5jax("bench", "--json", "--steps=3", *case_flags, *flags))
