"""Files to architectures and weights, and back."""
