"""What PyTorch's wrappers for several ranks keep to themselves."""
