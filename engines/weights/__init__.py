"""Weight updates, sleep, and an attached trainer's weights."""
