"""What transformers, Accelerate and Lightning add to PyTorch's modules."""
