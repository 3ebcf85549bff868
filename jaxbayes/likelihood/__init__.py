"""Maximum likelihood, its standard errors, tests, profiles and resampling."""
