"""LoRA adapters on a rank: their slots, and those that a step applies."""
