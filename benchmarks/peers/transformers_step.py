"""Times Transformers' training steps, after a warmup.

Takes one JSON argument, with a `config` and the `shape` of random batches, or with a `model` and a
file of `batches` of ids. Prints the seconds of a step and the peak memory.
"""

import itertools
import json
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence


def build_model(case):
    config = transformers.T5Config(**case["config"], decoder_start_token_id=0)
    config._attn_implementation = case["attention"]
    model = transformers.T5ForConditionalGeneration(config)
    if not case["config"]["tie_word_embeddings"]:  # Transformers 5 ties a new model regardless.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() / 32)
    return model


def make_random_batch(case, row_count):
    """The rows are full, so there is no attention mask."""
    inputs, targets = (
        torch.randint(3, case["config"]["vocab_size"], (row_count, length), device=case["device"])
        for length in case["shape"][1:]
    )
    return {"input_ids": inputs, "labels": targets}


def read_batches(case):
    def pad_rows(rows, value):
        return pad_sequence(list(map(torch.tensor, rows)), True, value).to(case["device"])

    batches = [
        {"input_ids": pad_rows(inputs, 0), "labels": pad_rows(targets, -100)}
        for inputs, targets in json.loads(Path(case["batches"]).read_text())
    ]
    return [{**batch, "attention_mask": batch["input_ids"] > 0} for batch in batches]


def make_autocast(case):
    return torch.autocast(case["device"], torch.bfloat16, enabled=case["precision"] == "bfloat16")


def time_steps(case, compute_loss, optimizer, updates):
    """Returns the seconds of each update but the first, and the last micro-batch's loss.

    An update is a list of micro-batches. A GPU is timed by events, so the host never waits.
    """
    is_cuda, timestamps = case["device"] == "cuda", []
    for microbatches in updates:
        for batch in microbatches:
            with make_autocast(case):
                loss = compute_loss(batch)
            (loss / len(microbatches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_cuda:
            timestamps.append(torch.cuda.Event(enable_timing=True))
            timestamps[-1].record()
        else:
            timestamps.append(time.perf_counter())
    if is_cuda:
        torch.cuda.synchronize()
        timestamps = [0.0, *(timestamps[0].elapsed_time(event) / 1e3 for event in timestamps[1:])]
    return [end - start for start, end in itertools.pairwise(timestamps)], loss.item()


def get_peak_bytes(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(case):
    torch.manual_seed(0)
    if "model" in case:
        model = transformers.T5ForConditionalGeneration.from_pretrained(
            case["model"], attn_implementation=case["attention"]
        )
        batches = read_batches(case)
    else:
        model = build_model(case)
        batches = [make_random_batch(case, case["shape"][0])] * 5

    model = model.to(case["device"]).train()
    if case["device"] == "cpu":
        optimizer = transformers.Adafactor(model.parameters(), lr=0.001, relative_step=False)
    else:  # Transformers' Adafactor would synchronize with the GPU for every weight.
        optimizer = torch.optim.Adafactor(model.parameters(), lr=0.001, foreach=True)
    forward = torch.compile(model) if case["compile"] else model

    def compute_loss(batch):
        return forward(**batch, use_cache=False).loss

    seconds, _ = time_steps(case, compute_loss, optimizer, [[batch] for batch in batches])
    # Real batches differ in length. Random ones have two warmup steps, as in `t5jax bench`.
    average = statistics.mean(seconds) if "model" in case else statistics.median(seconds[1:])
    print(json.dumps({"seconds": average, "bytes": get_peak_bytes(case["device"])}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
