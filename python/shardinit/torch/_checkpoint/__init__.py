"""A model's initial weights on demand, and checkpoints of them."""
