"""Plugins: `base.py`, then one file for each."""
