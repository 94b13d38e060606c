"""Prepares small TFDS datasets on disk, with each builder's real schema."""

from t5jax.data.seqio import tf_runtime


def prepare_tfds_dataset(root, name, splits):
    """Writes the dataset `name` (`dataset` or `dataset/config`) under the directory `root`.

    `splits` maps each split to its examples.
    """
    tf_runtime.initialize_tensorflow()
    import tensorflow_datasets as tfds

    builder = tfds.builder(name, data_dir=root)
    directory = builder.data_path
    directory.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity.from_builder(builder)
    info = tfds.core.DatasetInfo(builder=identity, features=builder.info.features)
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=70)
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()
