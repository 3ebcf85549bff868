"""Hard posteriors, each with events whose probabilities are known exactly or by quadrature."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist

type Values = Mapping[str, Any]

HARE = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1]
HARE += [40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
LYNX = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4]
LYNX += [8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]


class Target(NamedTuple):
    """`compute_events(draws)` lists boolean arrays, whose means should be `probabilities`."""

    model: Any
    data: Any
    compute_events: Callable[[Values], list[np.ndarray]]
    probabilities: Any


def build_grid_target(
    model: jb.Model, data: Any, axes: Values, compute_events: Callable[[Values], list[np.ndarray]]
) -> Target:
    """Sum the density over a grid of real scalar parameters, given in the model's order."""
    points = np.stack(np.meshgrid(*axes.values(), indexing="ij"), -1).reshape(-1, len(axes))
    density = jb.build_log_density(model, data)
    weights = special.softmax(np.nan_to_num(jax.jit(jax.vmap(density))(points), nan=-np.inf))
    events = compute_events(dict(zip(axes, points.T, strict=True)))
    return Target(model, data, compute_events, [weights @ event for event in events])


def build_normal_modes(weights: Any, centers: Any, scales: Any, prior_scale: float) -> Target:
    """A normal prior, and a likelihood that makes the posterior a mixture of normals."""
    weights, centers, scales = np.array(weights), np.array(centers, float), np.array(scales, float)
    dimension = centers.shape[1]
    variances = scales[:, None] ** 2 + prior_scale**2
    log_evidences = stats.norm.logpdf(centers, 0, np.sqrt(variances)).sum(1)
    data = {"w": special.softmax(np.log(weights) - log_evidences), "c": centers, "s": scales}

    def build_likelihood(x: Any, w: Any, c: Any, s: Any) -> dist.Distribution:
        terms = jnp.log(w) + dist.Normal(x, s[:, None]).log_prob(c).sum(1)
        return dist.Custom(lambda y: y + jax.nn.logsumexp(terms))

    def compute_events(draws: Values) -> list[np.ndarray]:
        distances = ((draws["x"][..., None, :] - centers) ** 2).sum(-1) / scales**2
        return [distances.argmin(-1) == index for index in range(len(weights))]

    model = jb.Model({"x": dist.Normal(0, prior_scale).expand(dimension)}, {"y": build_likelihood})
    return Target(model, data | {"y": 0.0}, compute_events, weights)


def build_random_modes(count: int, dimension: int, spread: float, scale: float) -> Target:
    rng = np.random.default_rng(count + dimension)
    centers = spread * rng.normal(size=(count, dimension))
    scales = scale * rng.uniform(0.8, 1.25, count)
    return build_normal_modes(rng.dirichlet(np.full(count, 3.0)), centers, scales, spread)


def build_prior_mixture(weights: Any, centers: Any, scales: Any, cuts: Any) -> Target:
    model = jb.Model({"x": lambda w, m, s: dist.Mixture(w, dist.Normal(m, s))})
    data = {k: np.array(x, float) for k, x in zip("wms", (weights, centers, scales), strict=True)}
    probabilities = [np.dot(weights, stats.norm.cdf(cut, centers, scales)) for cut in cuts]
    return Target(model, data, lambda draws: [draws["x"] < cut for cut in cuts], probabilities)


def build_frequency(frequency: float, noise: float, count: int = 100) -> Target:
    t = np.linspace(0, 10, count)
    y = np.sin(frequency * t) + noise * np.random.default_rng(0).normal(size=count)
    model = jb.Model(
        {"f": dist.Normal(0, 10)}, {"y": lambda f, t, s: dist.Normal(jnp.sin(f * t), s)}
    )
    return build_grid_target(
        model,
        {"t": t, "y": y, "s": noise},
        {"f": np.linspace(-50, 50, 100_001)},
        lambda draws: [abs(draws["f"] - frequency) < 0.3, draws["f"] < frequency, draws["f"] < 0],
    )


def build_cauchy_location(y: list[float]) -> Target:
    model = jb.Model({"loc": dist.Normal(0, 30)}, {"y": lambda loc: dist.Cauchy(loc, 0.1)})
    axes = {"loc": np.linspace(-60, 60, 120_001)}
    return build_grid_target(model, {"y": y}, axes, lambda draws: [draws["loc"] > 20])


def build_conflict() -> Target:
    model = jb.Model({"mu": dist.StudentT(4, 0, 1)}, {"y": lambda mu: dist.StudentT(4, mu, 0.8)})
    axes = {"mu": np.linspace(-100, 150, 50_001)}
    return build_grid_target(model, {"y": [40.0]}, axes, lambda draws: [draws["mu"] > 20])


def build_spike_likelihood() -> Target:
    model = jb.Model(
        {"x": dist.Normal(0, 10)},
        {"y": lambda x: dist.Mixture([0.5, 0.5], dist.Normal(x, np.array([0.05, 10.0])))},
    )
    axes = {"x": np.linspace(-60, 60, 120_001)}
    return build_grid_target(model, {"y": 3.0}, axes, lambda draws: [abs(draws["x"] - 3) < 0.2])


def build_signed_root() -> Target:
    model = jb.Model({"r": dist.Normal(1, 2)}, {"y": lambda r: dist.Normal(r**2, 0.1)})
    axes = {"r": np.linspace(-3, 3, 20_001)}
    return build_grid_target(model, {"y": [4.0, 4.1]}, axes, lambda draws: [draws["r"] > 0])


def build_rare_indicator() -> Target:
    model = jb.Model(
        {"z": dist.Bernoulli(0.02), "x": lambda z: dist.Normal(20.0 * z, 1)},
        {"y": lambda z: dist.Normal(z, 0.2)},
    )
    probability = special.expit(special.logit(0.02) + (0.65**2 - 0.35**2) / (2 * 0.2**2))
    return Target(model, {"y": 0.65}, lambda draws: [draws["z"] == 1], [probability])


def build_variable_selection(is_in_prior: bool) -> Target:
    """The indicators select a spike or a slab in the prior, or multiply the coefficients."""
    rng, count, (spike, slab) = np.random.default_rng(1), 5, (0.001, 2.0)
    x = rng.normal(size=(40, count))
    y = x @ [1.0, 0.45, 0.0, 0.3, 0.0] + rng.normal(size=40)
    prior: dict[str, Any] = {"z": dist.Bernoulli(0.5).expand(count)}
    if is_in_prior:
        prior["b"] = lambda z: dist.Normal(0, jnp.where(z == 1, slab, spike))
        model = jb.Model(prior, {"y": lambda b, x: dist.Normal(x @ b, 1)})
    else:
        prior["b"], spike = dist.Normal(0, slab).expand(count), 0.0
        model = jb.Model(prior, {"y": lambda b, z, x: dist.Normal(x @ (z * b), 1)})
    subsets = np.array(list(itertools.product([0, 1], repeat=count)))
    covariances = (np.eye(40) + x * np.where(z, slab, spike) ** 2 @ x.T for z in subsets)
    weights = special.softmax([stats.multivariate_normal(cov=c).logpdf(y) for c in covariances])
    return Target(
        model,
        {"x": x, "y": y},
        lambda draws: list(np.moveaxis(draws["z"] == 1, -1, 0)),
        weights @ subsets,
    )


def build_funnel() -> Target:
    def compute_log_prob(p: Values) -> Any:
        return (
            dist.Normal(0, 3).log_prob(p["v"])
            + dist.Normal(0, jnp.exp(p["v"] / 2)).log_prob(p["x"]).sum()
        )

    cuts, model = [-3.0, 0.0, 3.0], jb.Density(compute_log_prob, {"v": 0.0, "x": np.zeros(4)})
    return Target(model, None, lambda d: [d["v"] < x for x in cuts], stats.norm.cdf(cuts, 0, 3))


def build_banana() -> Target:
    model = jb.Density(
        lambda p: -((p["a"] / 10) ** 2) / 2 - (p["b"] - 0.03 * (p["a"] ** 2 - 100)) ** 2 / 2,
        {"a": 0.0, "b": 0.0},
    )
    cuts = [-10.0, 0.0, 15.0]
    return Target(model, None, lambda d: [d["a"] < x for x in cuts], stats.norm.cdf(cuts, 0, 10))


def build_double_well() -> Target:
    """A tilted quartic in each of 4 coordinates, as a `Density`: 16 modes in the initial box."""
    model = jb.Density(lambda x: jnp.sum(-20 * (x**2 - 1) ** 2 + 0.4 * x), np.zeros(4))
    grid = np.linspace(-2, 2, 4000)
    probability = special.softmax(-20 * (grid**2 - 1) ** 2 + 0.4 * grid) @ (grid > 0)
    return Target(model, None, lambda d: list(np.moveaxis(d["x"] > 0, -1, 0)), [probability] * 4)


def build_moving_average() -> Target:
    """MA(1) with its exact likelihood, in which (θ, σ) and (1/θ, |θ| σ) fit equally well."""
    noise = np.random.default_rng(2).normal(size=201)
    y = noise[1:] + 0.4 * noise[:-1]
    angles = np.pi * np.arange(1, 201) / 201  # The sine transform diagonalizes its covariance.
    rotated = np.sqrt(2 / 201) * np.sin(np.outer(angles, np.arange(1, 201))) @ y
    model = jb.Model(
        {"theta": dist.Normal(0, 2), "log_sd": dist.Normal(0, 1)},
        {
            "y": lambda theta, log_sd, c: dist.Normal(
                0, jnp.exp(log_sd) * jnp.sqrt(1 + theta**2 + 2 * theta * c)
            )
        },
    )
    axes = {"theta": np.linspace(-1, 9, 500), "log_sd": np.linspace(-2.5, 0.5, 200)}
    data = {"y": rotated, "c": np.cos(angles)}
    return build_grid_target(model, data, axes, lambda draws: [draws["theta"] > 1])


def solve_ode(compute_derivative: Callable[[Any], Any], start: Any, step: float, count: int) -> Any:
    """Return `start` and `count` steps of the classical Runge-Kutta method."""

    def take_step(z: Any, _: None) -> tuple[Any, Any]:
        a = compute_derivative(z)
        b = compute_derivative(z + step / 2 * a)
        c = compute_derivative(z + step / 2 * b)
        z += step / 6 * (a + 2 * b + 2 * c + compute_derivative(z + step * c))
        return z, z

    return jnp.concatenate([start[None], jax.lax.scan(take_step, start, length=count)[1]])


def build_pendulum() -> Target:
    def compute_angles(rate: Any) -> Any:
        def compute_derivative(z: Any) -> Any:
            return jnp.stack([z[1], -jnp.exp(2 * rate) * jnp.sin(z[0])])

        return solve_ode(compute_derivative, jnp.array([1.0, 0.0]), 0.2, 50)[:, 0]

    y = np.asarray(compute_angles(np.log(4))) + 0.3 * np.random.default_rng(3).normal(size=51)
    model = jb.Model(
        {"rate": dist.Normal(0, 1)}, {"y": lambda rate: dist.Normal(compute_angles(rate), 0.3)}
    )
    return build_grid_target(
        model,
        {"y": y},
        {"rate": np.linspace(-3, 2.4, 20_001)},
        lambda draws: [draws["rate"] < np.log(4), abs(draws["rate"] - np.log(4)) < 0.05],
    )


def build_lynx_hare() -> Target:
    """The Lotka-Volterra model of Carpenter (2018). Its other modes are 40 log units lower."""

    def solve_populations(theta: Any, z0: Any) -> Any:
        def compute_derivative(log_z: Any) -> Any:
            return theta[::2] * np.array([1, -1]) - theta[1::2] * np.array([1, -1]) * jnp.exp(
                log_z[::-1]
            )

        return solve_ode(compute_derivative, jnp.log(z0), 1.0, 20)

    model = jb.Model(
        prior={
            "theta": dist.Truncated(dist.Normal([1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]), low=0),
            "z0": dist.LogNormal(np.log(10), 1).expand(2),
            "sigma": dist.LogNormal(-1, 1).expand(2),
        },
        likelihood={"y": lambda _log_z, sigma: dist.LogNormal(_log_z, sigma)},
        derived={"_log_z": solve_populations},
    )
    return Target(model, {"y": np.c_[HARE, LYNX]}, lambda d: [d["sigma"].max(-1) < 0.5], [1.0])


TARGETS: dict[str, Callable[[], Target]] = {
    "distant pair": lambda: build_prior_mixture([0.3, 0.7], [-50, 80], [1, 2], [0]),
    "small second mode": lambda: build_prior_mixture([0.9, 0.1], [0, 200], [1, 0.1], [100]),
    "scale mixture": lambda: build_prior_mixture([0.8, 0.2], [0, 0], [1, 1000], [-5, 5]),
    "spike in the likelihood": build_spike_likelihood,
    "unequal widths, 2-d": lambda: build_normal_modes([0.5, 0.5], [[-5, 3], [6, 0]], [0.3, 1], 6),
    "20 modes, 2-d": lambda: build_random_modes(20, 2, 10.0, 0.1),
    "3 modes, 5-d": lambda: build_random_modes(3, 5, 5.0, 0.3),
    "8 modes, 10-d": lambda: build_random_modes(8, 10, 3.0, 0.3),
    "4 modes, 20-d": lambda: build_random_modes(4, 20, 3.0, 0.5),
    "double wells, 4-d": build_double_well,
    "frequency 6": lambda: build_frequency(6, 0.3),
    "frequency 17": lambda: build_frequency(17, 0.3),
    "aliased frequency": lambda: build_frequency(2, 0.3, 16),
    "distant Cauchy mode": lambda: build_cauchy_location([-1, -1.1, -0.9, 40, 40.1, 39.9, 40.05]),
    "prior-data conflict": build_conflict,
    "sign of a root": build_signed_root,
    "rare indicator": build_rare_indicator,
    "spike and slab": lambda: build_variable_selection(True),
    "indicator times coefficient": lambda: build_variable_selection(False),
    "funnel": build_funnel,
    "banana": build_banana,
    "moving average": build_moving_average,
    "pendulum ODE": build_pendulum,
    "lynx-hare ODE": build_lynx_hare,
}
