"""Reading and rewriting the programs that JAX traces from a model."""
