"""Which part of a global tensor a tensor holds, and strided sets of positions."""
