"""Megatron models over our kernels: layer specs, process groups and KV tensors."""
