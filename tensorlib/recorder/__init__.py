"""Gets tensors out of a PyTorch training loop. The only part of the library that imports torch."""
