"""Transformers' training step for `benchmarks.gpu`: compiled first, and timed on the start signal.

Takes the JSON argument of transformers_step.py, with a `step_count`. Until the signal, the step is
never executed and the weights are not allocated, so many workers can share one GPU.
"""

import contextlib
import json
import statistics
import sys

import attention_patches
import protocol
import torch
import transformers_step
from torch._inductor.compile_fx import compile_fx

# The remainder is for fragmentation, and for the CUDA contexts of the workers that are waiting.
USABLE_MEMORY_FRACTION = 0.8


class ExecutionSkippedError(Exception):
    """Raised instead of the first execution of a compiled graph."""


def estimate_peak_bytes(case, parameter_count, row_count):
    """Models a compiled AdamW step under autocast, with a micro-batch size of `row_count`."""
    config, (_, inputs, targets) = case["config"], case["shape"]
    width, inner = config["d_model"], config["num_heads"] * config["d_kv"]
    # A sublayer saves its input in float32, and its normalised input and the rest in bfloat16.
    attention, feed_forward = 6 * width + 8 * inner, 6 * width + 6 * config["d_ff"]
    score = 6 * config["num_heads"] if case["attention"] == "eager" else 0
    encoder = inputs * (attention + feed_forward + score * inputs)
    decoder = targets * (2 * attention + feed_forward + score * (targets + inputs))
    decoder += 4 * inputs * inner
    layers = config["num_layers"] * encoder + config["num_decoder_layers"] * decoder
    return 18 * parameter_count + row_count * (layers + 8 * targets * config["vocab_size"])


def choose_microbatch_size(case, parameter_count):
    """The largest divisor of the batch size that fits. A retry would have to compile again."""
    batch_size = case["shape"][0]
    if case["device"] == "cpu":
        return batch_size
    limit = USABLE_MEMORY_FRACTION * torch.cuda.get_device_properties(0).total_memory
    sizes = (size for size in range(batch_size, 0, -1) if batch_size % size == 0)
    for size in sizes:
        if estimate_peak_bytes(case, parameter_count, size) <= limit:
            return size
    return 1


def alias_parameters(model, device):
    """Replaces the meta parameters by views of one buffer: tracing reads only their metadata."""
    buffer = torch.zeros(max(weight.numel() for weight in model.parameters()), device=device)
    views = {}
    for weight in model.parameters():
        views[weight] = torch.nn.Parameter(torch.empty(0, device=device))
        views[weight].data = buffer[: weight.numel()].view(weight.shape)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, views[weight])


def initialize_parameters(model, shapes):
    for weight, shape in zip(model.parameters(), shapes, strict=True):
        weight.data = torch.zeros(shape, device=weight.device)
    model.apply(model._init_weights)
    if model.lm_head.weight is not model.shared.weight:
        torch.nn.init.normal_(model.lm_head.weight, std=model.config.d_model**-0.5)


def compile_without_executing(case, compute_loss, batch):
    """Compiles the forward and the backward graph. A graph break is an error."""
    skip_execution = True

    def compile_graph(graph, example_inputs):
        compiled_graph = compile_fx(graph, example_inputs)

        def execute_graph(*arguments):
            if skip_execution:
                raise ExecutionSkippedError
            return compiled_graph(*arguments)

        return execute_graph

    torch._functorch.config.force_non_lazy_backward_lowering = True
    compiled = torch.compile(compute_loss, backend=compile_graph, fullgraph=True, dynamic=False)
    with contextlib.suppress(ExecutionSkippedError), transformers_step.make_autocast(case):
        compiled(batch)
    skip_execution = False
    torch.compiler.set_stance("fail_on_recompile")
    return compiled


def main(case):
    attention_patches.make_position_bias_contiguous()
    attention_patches.disable_padding_masks(case["attention"])
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers_step.build_model(case).train()
    alias_parameters(model, case["device"])
    shapes = [weight.shape for weight in model.parameters()]
    microbatch_size = choose_microbatch_size(case, sum(shape.numel() for shape in shapes))
    microbatches = [
        transformers_step.make_random_batch(case, microbatch_size)
        for _ in range(case["shape"][0] // microbatch_size)
    ]

    def compute_loss(batch):
        return model(**batch, use_cache=False).loss

    if case["compile"]:
        compute_loss = compile_without_executing(case, compute_loss, microbatches[0])
    for weight in model.parameters():
        weight.data = weight.new_empty(0)
    torch.cuda.empty_cache()
    protocol.wait_for_start()

    initialize_parameters(model, shapes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    updates = [microbatches] * (case["step_count"] + 2)  # Inductor autotunes in the first.
    seconds, loss = transformers_step.time_steps(case, compute_loss, optimizer, updates)
    protocol.send_message(
        seconds=statistics.median(seconds[1:]),
        peak_bytes=transformers_step.get_peak_bytes(case["device"]),
        loss=loss,
        layout=f"micro-batch size {microbatch_size}" + (", compiled" if case["compile"] else ""),
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
