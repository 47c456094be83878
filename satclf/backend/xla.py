"""Building blocks of the TensorFlow functions that XLA fuses."""

import tensorflow as tf

compile_function = tf.function(jit_compile=True, autograph=False)


def shift_axis(tensor: tf.Tensor, axis: int, offset: int, fill_value: float = 0) -> tf.Tensor:
    """Move the values by an `offset` of 1 or -1."""
    paddings = [(1, 1) if index == axis else (0, 0) for index in range(len(tensor.shape))]
    padded = tf.pad(tensor, paddings, constant_values=fill_value)
    return padded[(slice(None),) * axis + (slice(1 - offset, 1 - offset + tensor.shape[axis]),)]
