"""The public functions, each beside its forward and closed-form backward."""
