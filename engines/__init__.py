"""The step loop: engines, the scheduler and its pools, the block pool and prefix cache."""
