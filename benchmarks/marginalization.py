"""Time and memory of mixed-model fits, by the number of rows in nested groups.

Run `python benchmarks/marginalization.py [ROW_COUNT ...]`. Each size runs in a new process, so that
its first call and its peak memory are its own.
"""

import resource
import subprocess
import sys
import time

import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

ROWS_PER_GROUP, GROUPS_PER_SITE = 10, 10


def build_model(group_count, site_count):
    """Rows in groups in sites, with an intercept and a slope."""

    def build_distribution(beta, scales, sigma, u, v, x, group, site):
        mean = beta[0] + beta[1] * x + scales[0] * u[group] + scales[1] * v[site]
        return dist.Normal(mean, sigma)

    prior = {
        "beta": dist.Flat(shape=2),
        "scales": dist.HalfNormal(1).expand(2),
        "sigma": dist.HalfNormal(1),
        "u": dist.Normal(0, 1).expand(group_count),
        "v": dist.Normal(0, 1).expand(site_count),
    }
    return jb.Model(prior, {"y": build_distribution})


def measure_fit(row_count):
    rng = np.random.default_rng(0)
    group = rng.permutation(row_count) // ROWS_PER_GROUP
    site, x = group // GROUPS_PER_SITE, rng.normal(size=row_count)
    u, v = rng.normal(size=group.max() + 1), rng.normal(size=site.max() + 1)
    y = 1 + 0.3 * x + 0.5 * u[group] + 0.7 * v[site] + rng.normal(size=row_count)
    data, seconds = {"y": y, "x": x, "group": group, "site": site}, []
    for _ in range(2):
        start = time.process_time()
        fit = jb.mle(build_model(len(u), len(v)), data, marginalize=["u", "v"])
        fit.stderr(), fit.random_effects.sd
        seconds.append(time.process_time() - start)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{row_count:>9,} rows, {len(u):>7,} groups: first {seconds[0]:.1f} s, warm "
        f"{seconds[1]:.2f} s, peak {megabytes:,.0f} MB, {fit.status}, {fit.estimate['scales']}"
    )


if __name__ == "__main__":
    if len(sizes := sys.argv[1:] or ["10000", "100000", "1000000"]) == 1:
        measure_fit(int(sizes[0]))
    else:
        for size in sizes:
            subprocess.run([sys.executable, __file__, size], check=True)
