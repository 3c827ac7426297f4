"""What makes the kernels differentiable."""
