"""Passes over the training data that can be taken up in the middle."""
