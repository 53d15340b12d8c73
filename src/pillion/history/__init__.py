"""Reading a run, live or ended, with no framework."""
