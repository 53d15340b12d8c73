"""Models outside a run: model files, warm starts, comparisons, summaries and exports."""
