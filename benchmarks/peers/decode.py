"""Times CTranslate2 and Transformers on a case, and prints each set-up's seconds as JSON.

With a JSON argument it runs that case's `setup` once, without a warmup, and imports only what that
needs. Otherwise it serves each JSON line on stdin. Inputs are sorted by length.
"""

import functools
import json
import os
import sys
import time

import huggingface_hub
import tokenizers

MAX_INPUT_LENGTH = 512
CORE_COUNT = len(os.sched_getaffinity(0))


def encode_calls(case):
    """Returns each call's (input, target) encodings, sorted by the input's length."""
    path = huggingface_hub.hf_hub_download(case["model"], "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.enable_truncation(MAX_INPUT_LENGTH)
    calls = ([tuple(tokenizer.encode_batch(pair)) for pair in call] for call in case["calls"])
    return [sorted(call, key=lambda pair: len(pair[0])) for call in calls]


def load_ctranslate2(case, worker_count, batch_size):
    """Returns a function that runs one call's pairs."""
    import ctranslate2

    directory = f"{case['temporary_directory']}/ctranslate2-{case['model'].replace('/', '-')}"
    if not os.path.exists(directory):
        ctranslate2.converters.TransformersConverter(case["model"]).convert(directory)
    translator = ctranslate2.Translator(
        directory,
        case["device"],
        compute_type=case["precision"],
        inter_threads=worker_count,
        intra_threads=CORE_COUNT // worker_count,
    )

    def run_call(pairs):
        inputs = [source.tokens for source, _ in pairs]
        if case["operation"] == "score":  # It appends the target's EOS itself.
            targets = [target.tokens[:-1] for _, target in pairs]
            return translator.score_batch(inputs, targets, max_batch_size=batch_size)
        options = {"beam_size": case["beam_size"], "max_decoding_length": case["max_length"]}
        return translator.translate_batch(inputs, max_batch_size=batch_size, **options)

    return run_call


def load_transformers(case, batch_size):
    """Returns a function that scores or embeds one call's pairs."""
    import torch
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(case["model"]).to(case["device"])

    def pad_ids(encodings):
        rows = [torch.tensor(encoding.ids) for encoding in encodings]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(case["device"])

    @torch.inference_mode()
    def run_call(pairs):
        for start in range(0, len(pairs), batch_size):
            inputs, targets = map(pad_ids, zip(*pairs[start : start + batch_size], strict=True))
            mask = inputs > 0
            if case["operation"] == "score":
                model(inputs, attention_mask=mask, labels=targets, use_cache=False).loss.item()
            else:
                states = model.encoder(inputs, attention_mask=mask).last_hidden_state
                ((states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)).cpu()

    return run_call


def list_setups(case):
    """Maps each set-up's name to a function that loads it."""
    input_count, setups = len(case["calls"][0]), {}
    if case["operation"] != "embed":  # CTranslate2 does not expose T5's encoder.
        worker_count = min(CORE_COUNT, input_count) if case["device"] == "cpu" else 1
        share = input_count // worker_count
        large = (worker_count, 64) if share >= 64 else (1, input_count)
        for count, size in {(worker_count, min(16, share)), large}:
            name = f"CTranslate2, {count} worker(s), batches of {size}"
            setups[name] = functools.partial(load_ctranslate2, case, count, size)
    if case["operation"] != "predict":
        for size in 4, 16:
            name = f"Transformers, batches of {size}"
            setups[name] = functools.partial(load_transformers, case, size)
    return setups


def time_calls(run_call, calls, warmup_call):
    run_call(warmup_call)
    start = time.perf_counter()
    for call in calls:
        run_call(call)
    return time.perf_counter() - start


def time_random_weights(case):
    """Times Transformers' `generate` on `ids`, with EOS banned."""
    import torch
    import transformers

    config = transformers.T5Config(**case["config"], decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    model = model.to(case["device"], getattr(torch, case["precision"])).eval()
    options = {"num_beams": case["beam_size"], "max_new_tokens": case["max_length"]}
    generate = functools.partial(model.generate, suppress_tokens=[0, 1], **options)
    batch_size = 32 if case["device"] == "cpu" else 256
    batches = torch.tensor(case["ids"], device=case["device"]).split(batch_size)
    return {"Transformers": time_calls(generate, batches, batches[0])}


def time_setups(case):
    if "config" in case:
        return time_random_weights(case)
    calls = encode_calls(case)
    return {
        name: time_calls(load(), calls, calls[0][:2]) for name, load in list_setups(case).items()
    }


def run_setup(case):
    (call,) = encode_calls(case)
    list_setups(case)[case["setup"]]()(call)
    return {}


if sys.argv[1:]:
    print(json.dumps(run_setup(json.loads(sys.argv[1]))))
else:
    for line in sys.stdin:
        print(json.dumps(time_setups(json.loads(line))), flush=True)
