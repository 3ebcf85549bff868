"""Priors on a parameter table, and its posterior."""
