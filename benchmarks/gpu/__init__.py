"""Many vectorized chains: `jb.sample` beside ChEES-HMC, LAPS and NUTS, on the default device."""
