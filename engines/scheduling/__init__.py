"""Continuous batching on integers: the scheduler, its sequences, the block pool and speculation."""
