"""Pretrain or fine-tune a model. Running the same command again resumes the run."""

import argparse
import re

from t5jax.cli import gin_flags, host_flags

_EPILOG = """\
common macros (set one with --gin.NAME=VALUE; docs/configuration.md lists all settings):
  MODEL_DIR                 the directory for checkpoints and logs (required)
  TRAIN_STEPS               the number of updates
  TRAIN_EPOCHS              the number of epochs, instead of TRAIN_STEPS
  TRAIN_FILES               training files, as a path or a pattern
  VALIDATION_FILES          validation files
  MIXTURE_OR_TASK_NAME      a task from `t5jax tasks`, instead of TRAIN_FILES
  DATA_DIR                  the directory with that task's files
  INITIAL_CHECKPOINT_PATH   the checkpoint or Hugging Face model to start from
  VOCABULARY_PATH           a SentencePiece model or a Hugging Face name
  BATCH_SIZE                rows in the global batch
  TASK_FEATURE_LENGTHS      tokens per row, as in "{'inputs': 512, 'targets': 114}"
  LEARNING_RATE             the peak learning rate
  EVAL_PERIOD               steps between evaluations
  SAVE_PERIOD               steps between checkpoints

examples:
  # Pretrain on text files.
  t5jax train --gin_file gin/runs/pretrain.gin --gin_file gin/sizes/t5_1_1/small.gin \\
    --gin.TRAIN_FILES='corpus/*.txt' --gin.TRAIN_STEPS=10000 --gin.MODEL_DIR=runs/pretrained

  # Fine-tune that model on a table of inputs and targets.
  t5jax train --gin_file gin/runs/finetune.gin --gin.INITIAL_CHECKPOINT_PATH=runs/pretrained \\
    --gin.TRAIN_FILES=train.csv --gin.VALIDATION_FILES=dev.csv --gin.TRAIN_EPOCHS=3 \\
    --gin.MODEL_DIR=runs/finetuned
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EPILOG, argparse.RawDescriptionHelpFormatter
    gin_flags.add_arguments(parser)
    host_flags.add_arguments(parser)
    parser.set_defaults(is_reproducible=True)


def _abbreviate_sentinels(text: str) -> str:
    return re.sub(r"<extra_id_(\d+)>", r"[\1]", text)


def run_command(args: argparse.Namespace) -> int:
    from t5jax.setup.training_run import create_training_run
    from t5jax.training.loop import train
    from t5jax.training.preemption import TrainingInterrupted

    config = gin_flags.load_config(args)
    try:
        examples = train(create_training_run(config))
    except TrainingInterrupted as interrupted:
        return interrupted.exit_status
    for example in examples:
        inputs, prediction, target = map(_abbreviate_sentinels, example)
        print(f"\n     Input: {inputs}\nPrediction: {prediction}\n    Target: {target}")
    return 0
