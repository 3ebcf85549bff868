import json

import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def case(shared):
    """Reads a reference case: its frame, and what is known about it."""

    def read(name):
        directory = shared / "reference" / "classical"
        return pd.read_csv(directory / f"{name}.csv"), json.loads(
            (directory / f"{name}.json").read_text()
        )

    return read


@pytest.fixture(scope="session")
def two_factors():
    """Simulates x1..x3 on f and x4..x6 on g, with loadings 1, 0.8, 1.2 and Cov(f, g) = 0.4."""

    def simulate(seed=0, n=400):
        rng = np.random.default_rng(seed)
        factors = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], n)
        rows = factors @ np.kron(np.eye(2), [1, 0.8, 1.2]) + rng.normal(0, 0.5**0.5, (n, 6))
        return pd.DataFrame(rows + np.arange(6), columns=[f"x{k}" for k in range(1, 7)])

    return simulate


@pytest.fixture(scope="session")
def heywood():
    """200 rows whose correlations are exactly 0.8, 0.8 and 0.5."""
    noise = np.random.default_rng(0).normal(size=(200, 3))
    white = np.linalg.qr(noise - noise.mean(0))[0] * 200**0.5
    root = np.linalg.cholesky([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
    return pd.DataFrame(white @ root.T, columns=["x1", "x2", "x3"])
