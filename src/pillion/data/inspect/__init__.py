"""Finds the state that data hides, and what no resume can bring back."""
