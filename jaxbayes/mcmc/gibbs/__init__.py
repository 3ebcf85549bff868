"""Gibbs sampling planned from the model: which update each variable gets, and the blocks."""
