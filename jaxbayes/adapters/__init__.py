"""Models that were written in NumPyro or PyMC. Each library is imported by its adapter alone."""
