"""Trackers: `tracker.py` is what they share, `sender.py` the process that feeds one, then one file for each."""
