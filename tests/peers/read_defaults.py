"""Prints the prefix and generation settings that Transformers loads, and saves the model again."""

import json
import sys

import transformers

source, destination = json.loads(sys.argv[1])
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
model.save_pretrained(destination)
names = ("num_beams", "max_length", "suppress_tokens")
settings = {name: getattr(model.generation_config, name) for name in names}
print(json.dumps({"prefix": model.config.prefix, **settings}))
