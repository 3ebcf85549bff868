"""Drawing from a posterior with Markov chains."""
