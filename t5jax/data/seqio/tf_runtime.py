"""The single entry point to TensorFlow, TFDS and SeqIO, which are used only to read data."""

import functools
import logging
import os

from t5jax.errors import UserError


@functools.cache
def initialize_tensorflow() -> None:
    """Imports TensorFlow so that it leaves the accelerators to JAX and probes no cloud service.

    Call it before anything else imports TensorFlow, the user's task module included.
    """
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # Importing JAX sets that.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    try:
        import tensorflow as tf

        for device_type in ("GPU", "TPU"):
            tf.config.set_visible_devices([], device_type)
        import seqio  # noqa: F401
        from tensorflow_datasets.core import visibility
        from tensorflow_datasets.core.utils import gcs_utils
    except ImportError as error:
        raise UserError(
            f"TFDS data and SeqIO tasks need TensorFlow, which cannot be imported ({error}). "
            "Your own files, and official ones under DATA_DIR, are read without it."
        ) from error
    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    logging.getLogger("absl").setLevel(logging.ERROR)
