"""Variational inference with a normal approximation."""
