"""The same calls for Keras 2 and Keras 3."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

__all__ = ["disable_auto_shard", "export_saved_model", "is_gpu_available"]


def export_saved_model(
    model: keras.Model | tf.Module, export_dir: str | os.PathLike[str], is_chief: bool = False
) -> None:
    """Exports a SavedModel to any place that Spark can write. Every worker calls it; the chief's counts."""
    from tfos_feed._worker.context import Context

    if Context._current is not None:
        place = Context._current._saving_to(os.fspath(export_dir), is_chief)
    else:
        from tfos_feed._driver.storage.publication import output_dir
        from tfos_feed._spark.engines import active_storage

        place = output_dir(active_storage(), os.fspath(export_dir), is_chief)
    with place as folder:
        if any(kind.__module__.startswith("tf_keras") for kind in type(model).__mro__):
            # Keras 2 reads its metrics as it saves, and that takes every worker.
            model.save(folder, save_format="tf")
        elif is_chief and hasattr(model, "export"):
            model.export(folder, verbose=False)
        elif is_chief:
            import tensorflow as tf

            tf.saved_model.save(model, folder)


def disable_auto_shard(options: tf.data.Options) -> None:
    """Turns off tf.data's own sharding in these options. A feed's dataset needs no such call."""
    import tensorflow as tf

    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF


def is_gpu_available() -> bool:
    """Whether TensorFlow sees a GPU in this process."""
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))
