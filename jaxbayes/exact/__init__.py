"""Draws from a density of the user's own: checks and NumPy results over `jaxbayes.variates`."""
