"""T5X checkpoints, in the msgpack and in the Orbax format. Both keep arrays in TensorStore."""

import ast
import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorstore
from flax import serialization, traverse_util

from t5jax.checkpoints.base import Shapes
from t5jax.checkpoints.discovery import T5X_MSGPACK, T5X_ORBAX
from t5jax.checkpoints.foreign import ForeignCheckpoint, put_on_devices
from t5jax.errors import UserError, wrap_error
from t5jax.io import storage
from t5jax.model import Model, ModelConfig
from t5jax.model.parameter_layout import Arrays
from t5jax.model.variants import EMBEDDING, LOGITS_KERNEL


class T5XCheckpoint(ForeignCheckpoint):
    """A T5X checkpoint. It has no vocabulary, and its config is inferred from array shapes."""

    vocabulary = None
    has_cumulative_step = True

    def __init__(self, path: Path):
        self.name = str(path)
        self._path = path
        try:
            if (path / T5X_MSGPACK).is_file():
                self._arrays = _open_msgpack_arrays(path)
            else:
                self._arrays = _open_orbax_arrays(path)
        except (
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            SyntaxError,  # From an invalid array name in Orbax's metadata.
            AssertionError,  # From Flax, for an invalid tree.
        ) as error:
            raise self._wrap_read_error(error) from error
        self.step: int = int(self._read_array("state/step"))
        shapes = {
            name.removeprefix("target/"): array.shape
            for name, array in self._arrays.items()
            if name.startswith("target/")
        }
        self.config = self._infer_config(shapes)
        self.check_tensors(
            {name: weight.shape for name, weight in Model(self.config).shapes.items()}, shapes
        )

    def read_weight(self, name: str) -> np.ndarray:
        return self._read_array(f"target/{name}")

    def get_weights_fingerprint(self) -> str:
        return storage.fingerprint_files(storage.glob_files_in(self._path, "**"))

    def read_optimizer_state(self, shapes: Shapes) -> Arrays:
        state = {}
        for name, shape in shapes.items():
            moment, _, weight = name.partition("/")
            t5x_name = "state/step" if name == "count" else f"state/param_states/{weight}/{moment}"
            if t5x_name not in self._arrays or tuple(self._arrays[t5x_name].shape) != shape.shape:
                raise UserError(f"{self.name} lacks {name} in the shape of this run's optimizer.")
            state[name] = put_on_devices(self._read_array(t5x_name), shape)
        return state

    def _read_array(self, name: str) -> np.ndarray:
        try:
            array = np.asarray(self._arrays[name])
        except (ValueError, KeyError) as error:
            raise self._wrap_read_error(error) from error
        return array.view(jnp.bfloat16) if array.dtype == np.uint16 else array

    def _wrap_read_error(self, error: Exception) -> UserError:
        return wrap_error(error, f"{self.name} cannot be read as a T5X checkpoint")

    def _infer_config(self, shapes: dict[str, Any]) -> ModelConfig:
        def get_shape(name: str) -> tuple[int, ...]:
            if name not in shapes:
                raise UserError(f"{self.name} lacks the tensor {name}.")
            return shapes[name]

        def count_layers(stack: str) -> int:
            return len(
                {name.split("/")[1] for name in shapes if name.startswith(f"{stack}/layers_")}
            )

        vocab_size, d_model = get_shape(EMBEDDING)
        head_count, bucket_count = get_shape("encoder/relpos_bias/rel_embedding")
        is_tied = LOGITS_KERNEL not in shapes
        get_shape("decoder/layers_0/mlp/wo/kernel")  # Raises if there is no decoder.
        return ModelConfig(
            vocab_size=vocab_size,
            d_model=d_model,
            d_ff=get_shape("encoder/layers_0/mlp/wo/kernel")[0],
            d_kv=get_shape("encoder/layers_0/attention/out/kernel")[0] // head_count,
            num_heads=head_count,
            num_encoder_layers=count_layers("encoder"),
            num_decoder_layers=count_layers("decoder"),
            feed_forward="relu" if "encoder/layers_0/mlp/wi/kernel" in shapes else "gated-gelu",
            tie_logits=is_tied,
            scale_logits=is_tied,
            position_buckets=bucket_count,
        )


def _open_array(kvstore: dict[str, Any], driver: str = "zarr") -> tensorstore.TensorStore:
    # A chunk that is missing is an error, and not a block of zeros.
    spec = {"driver": driver, "kvstore": kvstore, "fill_missing_data_reads": False}
    return tensorstore.open(spec, read=True).result()


def _open_msgpack_arrays(path: Path) -> dict[str, Any]:
    tree = serialization.msgpack_restore((path / T5X_MSGPACK).read_bytes())["optimizer"]
    leaves = traverse_util.flatten_dict(tree, sep="/", is_leaf=lambda _, node: "kvstore" in node)
    # The kvstore path in the file is ignored: each array is in the directory with its name.
    return {
        name: _open_array(storage.make_kvstore_spec(path / name.replace("/", ".")))
        if isinstance(leaf, dict)
        else leaf
        for name, leaf in leaves.items()
    }


def _open_orbax_arrays(path: Path) -> dict[str, Any]:
    metadata = json.loads((path / T5X_ORBAX).read_bytes())
    base_spec = storage.make_kvstore_spec(path / "state")
    is_ocdbt = (path / "state" / "manifest.ocdbt").exists()
    arrays = {}
    for key, entry in metadata["tree_metadata"].items():
        if not entry["value_metadata"].get("skip_deserialize"):
            parts = ast.literal_eval(key)
            kvstore = {"driver": "ocdbt", "base": base_spec, "path": ".".join(parts) + "/"}
            if not is_ocdbt:
                kvstore = {**base_spec, "path": f"{base_spec['path']}{kvstore['path']}"}
            arrays["/".join(parts)] = _open_array(
                kvstore, "zarr3" if metadata.get("use_zarr3") else "zarr"
            )
    return arrays
