"""The ways to run a layer's operations: under autograd, as a native program, or as GPU kernels."""
