"""What it takes for several processes to act as one run."""
