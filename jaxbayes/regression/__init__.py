"""Regression by formula: a front end that builds generalized linear and mixed models."""
