"""Names for what passes between TensorFlow, Keras and this package."""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

Tensor: TypeAlias = "tf.Tensor | tf.RaggedTensor | tf.SparseTensor"
TensorNest: TypeAlias = Any  # Tensors in tuples, lists and dicts, as `tf.nest` walks them. A batch is one.
SpecNest: TypeAlias = Any  # The same of `tf.TypeSpec`.
Gradient: TypeAlias = (
    "tf.Tensor | tf.IndexedSlices"  # Or None, where the loss does not depend on the variable.
)
Variable: TypeAlias = "keras.Variable | tf.Variable"
Logs: TypeAlias = dict[str, Any]  # A step's or an epoch's, by the metric's name.
