"""The module paths in pickles of `Draws` from versions up to 0.2.0."""
