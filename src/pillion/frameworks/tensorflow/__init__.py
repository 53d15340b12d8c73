"""`tf.data`, as a source of data. TensorFlow is never imported: its objects are known by their types."""
