"""What `jnorm.linen` and `jnorm.nnx` share. Both kinds of layer name their options alike."""
