"""`accelerate`: runs an unedited function on the kernels."""
