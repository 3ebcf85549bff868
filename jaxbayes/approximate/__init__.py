"""Posteriors without chains: exact, Laplace and quadrature."""
