"""Validation of the data, and their reduction to sample statistics."""
