"""Records the operations of a function, runs them, and gives their results to its objects."""
