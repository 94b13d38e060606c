"""Prints Transformers' token ids, logits, embeddings and greedy predictions for each model."""

import json
import sys
import tempfile

import torch
import transformers


def run_model(name, texts, with_ctranslate2=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).eval()
    outputs = []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt")
        sequences = model.generate(**ids, max_new_tokens=24, do_sample=False, num_beams=1)
        generated_ids = sequences[:, 1:]  # Without the start token.
        output = model(**ids, labels=generated_ids.contiguous())
        outputs.append(
            {
                "ids": ids.input_ids[0].tolist(),
                "prediction_ids": generated_ids[0].tolist(),
                "prediction": tokenizer.decode(
                    generated_ids[0], skip_special_tokens=True, clean_up_tokenization_spaces=False
                ),
                "logits": output.logits[0, :, ::7].tolist(),
                "embedding": output.encoder_last_hidden_state[0].mean(0).tolist(),
            }
        )
    if with_ctranslate2:
        import ctranslate2

        with tempfile.TemporaryDirectory() as directory:
            ctranslate2.converters.TransformersConverter(name).convert(directory, force=True)
            pieces = [tokenizer.convert_ids_to_tokens(entry["ids"]) for entry in outputs]
            options = {"beam_size": 1, "max_decoding_length": 24, "min_decoding_length": 0}
            results = ctranslate2.Translator(directory).translate_batch(pieces, **options)
        for entry, result in zip(outputs, results, strict=True):
            entry["ctranslate2_ids"] = tokenizer.convert_tokens_to_ids(result.hypotheses[0])
    return outputs


with torch.no_grad():
    print(json.dumps([run_model(*case) for case in json.loads(sys.argv[1])]))
