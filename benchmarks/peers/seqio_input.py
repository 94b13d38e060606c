"""Times SeqIO with the t5 package's span corruption, from TFRecord, and prints its tokens/s."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["NO_GCE_CHECK"] = "true"

import numpy as np
import seqio
import tensorflow as tf
from t5.data import preprocessors

case = json.loads(sys.argv[1])
corpus = Path(case["corpus"])
writers = [tf.io.TFRecordWriter(f"{corpus}.tfrecord-{shard}") for shard in range(8)]
for index, line in enumerate(corpus.read_text().splitlines()):
    example = seqio.dict_to_tfexample({"targets": json.loads(line)["text"]})
    writers[index % len(writers)].write(example.SerializeToString())
for writer in writers:
    writer.close()

feature = seqio.Feature(seqio.SentencePieceVocabulary(case["vocabulary"], extra_ids=100))
task = seqio.Task(
    "span_corruption",
    seqio.TFExampleDataSource(
        {"train": f"{corpus}.tfrecord-*"}, {"targets": tf.io.FixedLenFeature((), tf.string)}
    ),
    {"inputs": feature, "targets": feature},
    [
        seqio.preprocessors.tokenize,
        preprocessors.span_corruption,
        seqio.preprocessors.append_eos_after_trim,
    ],
)

rates = {}
for pack in (True, False):  # Rows are nearly full anyway, so a user could do without packing.
    dataset = seqio.get_dataset(
        task,
        {"inputs": 512, "targets": 114},
        seqio.EncDecFeatureConverter(pack=pack),
        shuffle=True,
        seed=0,
        num_epochs=None,
        batch_size=case["batch_size"],
    )
    batches = dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()
    for _ in range(case["warmup_batch_count"]):
        next(batches)
    start, token_count = time.perf_counter(), 0
    for _ in range(case["batch_count"]):
        batch = next(batches)
        token_count += np.count_nonzero(batch["encoder_input_tokens"])
        token_count += np.count_nonzero(batch["decoder_target_tokens"])
    name = f"SeqIO and t5 from TFRecord, {'packed' if pack else 'not packed'}"
    rates[name] = float(token_count / (time.perf_counter() - start))
    del batches
print(json.dumps(rates))
