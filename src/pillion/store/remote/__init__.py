"""A run's mirror: `storage` reaches the objects, `layout` says what they mean, `upload` and `download` move the run."""
