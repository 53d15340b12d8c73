"""`Run`, and what it is a front for. `docs/architecture.md` says who owns what."""
