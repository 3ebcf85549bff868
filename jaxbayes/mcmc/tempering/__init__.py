"""Parallel tempering: its density, its warm-up, and what it reports."""
