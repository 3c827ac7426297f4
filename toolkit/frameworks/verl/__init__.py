"""megaroll as the rollout engine of verl, and as its training pass."""
