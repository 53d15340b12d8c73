"""`run.fit` for the Trainer of transformers, and its subclasses."""
