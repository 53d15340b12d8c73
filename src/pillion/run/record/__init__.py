"""What an attempt writes into the run's folder, checkpoints apart."""
