"""Values from inside a model, recorded on request."""
