"""Point estimation of a parameter table, with standard errors and fit indices."""
