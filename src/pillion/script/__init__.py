"""Looks at the user's script from outside: its frames, its variables and its bytecode. It calls none of its code."""
