"""The run folder on disk. This layer knows bytes, not frameworks."""
