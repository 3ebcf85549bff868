"""The Hamiltonian methods, and the warm-up phases that they compose from the adapters."""
