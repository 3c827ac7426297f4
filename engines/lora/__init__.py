"""LoRA adapters by id, and which of them hold a slot on the device."""
