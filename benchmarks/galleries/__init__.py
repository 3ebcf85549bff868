"""Models of the kinds in the galleries of NumPyro and PyMC, on simulated data."""
