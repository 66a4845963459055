"""What makes a pair of row functions behave like any other JAX function."""
