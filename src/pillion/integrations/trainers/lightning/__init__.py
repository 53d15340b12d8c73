"""`run.fit` for Lightning, under either of its names."""
