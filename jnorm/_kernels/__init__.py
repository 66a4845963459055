"""Turns row functions into kernels. Nothing here knows an op by name."""
