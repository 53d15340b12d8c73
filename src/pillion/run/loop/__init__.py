"""The state machine that the script's loops drive, and what plugins see of it."""
