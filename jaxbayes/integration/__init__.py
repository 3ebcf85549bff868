"""Numerical integration of a density over a few dimensions."""
