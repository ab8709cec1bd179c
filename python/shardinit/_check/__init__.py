"""`shardinit check`: proves an installation on the machine where it is."""
