"""Puts on the tape what code does to tensors."""
