"""From a recorded program to one whose draws are fills."""
