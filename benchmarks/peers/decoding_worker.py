"""Transformers' `generate` with random weights for `benchmarks.gpu`, timed on the start signal.

Takes one JSON argument. With a static `cache`, `generate` compiles its decoding step on a GPU.
"""

import json
import sys

import attention_patches
import protocol
import torch
import transformers_step


@torch.no_grad()
def main(case):
    attention_patches.make_position_bias_contiguous()
    torch.manual_seed(0)
    model = transformers_step.build_model(case)
    model = model.to(case["device"], getattr(torch, case["precision"])).eval()
    inputs = transformers_step.make_random_batch(case, case["shape"][0])["input_ids"]
    options = {
        "num_beams": case["beam_size"],
        "max_new_tokens": case["shape"][2],
        "suppress_tokens": [0, 1],
        "disable_compile": not case["compile"],
    }
    if case["cache"] == "static":
        options["cache_implementation"] = "static"

    def decode():
        return int((model.generate(inputs, **options)[:, 1:] > 1).sum())

    for _ in range(3):  # Compilation, then the warmup and the capture of CUDA graphs.
        decode()
    torch.cuda.empty_cache()
    protocol.wait_for_start()

    is_compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    protocol.send_message(
        **protocol.time_decoding(decode, case["step_count"]),
        peak_bytes=transformers_step.get_peak_bytes(case["device"]),
        layout="compiled" if is_compiled else "uncompiled",
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
