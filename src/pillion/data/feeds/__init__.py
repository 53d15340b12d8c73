"""The ways to bring data back to a position."""
