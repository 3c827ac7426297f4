"""Requests to tensors and back: parameters, tokenizing, sampling, detokenizing."""
