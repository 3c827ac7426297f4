"""Kernels behind one set of signatures. They return partial sums; `models` does the collectives."""
