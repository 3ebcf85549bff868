"""Values and gradients against mpmath, with each parameter drawn over many orders of magnitude."""

from functools import partial
from typing import NamedTuple

import jax
import mpmath as mp
import numpy as np
import pytest
from mpmath import exp, log, log1p, loggamma, pi

from jaxbayes import distributions as dist

CASES = 24


def decades(rng, low, high):
    return 10 ** rng.uniform(low, high)


def signed(rng, low, high):
    return rng.choice([-1, 1]) * decades(rng, low, high)


def count(rng, high):
    return np.floor(decades(rng, -0.5, high))


def around(rng, mean, sd):
    """A positive value near the mean half of the time, and otherwise far from it."""
    x = mean + sd * 2 * rng.normal()
    return x if x > 0 and rng.random() < 0.5 else mean * decades(rng, -4, 3)


def log_beta(a, b):
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def log_choose(n, k):
    return -log(n + 1) - log_beta(k + 1, n - k + 1)


def tails(lower=None, upper=None):
    """Both log tails, from one that is not close to 1 at the working precision."""
    return (log(lower), log1p(-lower)) if upper is None else (log1p(-upper), log(upper))


def symmetric(z, tail):
    return tails(lower=tail(-z)) if z < 0 else tails(upper=tail(z))


def gamma_tails(a, x):
    if x < a + 1:
        return tails(
            lower=exp(a * log(x) - x - loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
        )
    return tails(upper=exp(-x - loggamma(a)) * mp.hyperu(1 - a, 1 - a, x, maxterms=10**6))


def beta_tails(a, b, x, y):
    if x > (a + 1) / (a + b + 2):
        return beta_tails(b, a, y, x)[::-1]
    series = mp.hyper([a + b, 1], [a + 1], x, maxterms=10**6, force_series=True)
    return tails(lower=exp(a * log(x) + b * log(y) - log_beta(a, b)) / a * series)


def normal_tail(z):
    return mp.erfc(z / mp.sqrt(2)) / 2


def t_tail(df):
    return lambda z: (
        exp(beta_tails(df / 2, mp.mpf(0.5), df / (df + z * z), z * z / (df + z * z))[0]) / 2
    )


def hazard_tails(h):
    return (log(-mp.expm1(-h)) if h < 1 else log1p(-exp(-h))), -h


class Family(NamedTuple):
    make: object
    draw: object
    log_prob: object
    log_tails: object = None
    fixed: int = 0  # Leading arguments, x included, that are integers and have no gradient.
    floor: object = lambda *case: 0.0  # An absolute error that is allowed in gradients.
    is_absolute: bool = False  # A log mass near zero is good to 1e-13, but not relatively.


def location_scale(make, log_prob, tail, far):
    def draw(rng):
        scale = decades(rng, -100, 100)
        loc = scale * rng.normal()
        return loc + scale * signed(rng, -3, far if rng.random() < 0.4 else 1.6), loc, scale

    return Family(
        make,
        draw,
        lambda x, loc, s: log_prob((x - loc) / s) - log(s),
        lambda x, loc, s: symmetric((x - loc) / s, tail),
    )


def folded(make, log_prob, cdf, tail, far):
    return Family(
        make,
        lambda r: ((s := decades(r, -50, 50)) * decades(r, *r.choice([(-100, far), (-2, 2)])), s),
        lambda x, s: log_prob(x / s) + log(2 / s),
        lambda x, s: tails(lower=cdf(x / s)) if x < s else tails(upper=2 * tail(x / s)),
    )


def draw_gamma(most):
    def draw(rng):
        a, rate = decades(rng, -10 if rng.random() < 0.3 else -1, most), decades(rng, -50, 50)
        return around(rng, max(a, rng.choice([0, 1])), a**0.5) / rate, a, rate

    return draw


def draw_beta(most):
    def draw(rng):
        a, b = (decades(rng, -10 if rng.random() < 0.3 else -1, most) for _ in "ab")
        odds = around(rng, (a + 0.5) / (b + 0.5), (a + 0.5) / (b + 0.5) * (1 / a + 1 / b) ** 0.5)
        return min(odds / (1 + odds), 1 - 1e-12), a, b

    return draw


def draw_binomial(most):
    def draw(rng):
        n, logit = count(rng, most) + 1, signed(rng, -2, 1.6)
        mean = n / (1 + np.exp(abs(logit)))
        k = min(np.floor(around(rng, mean + 1, mean**0.5)), n - 1)
        return (k if logit < 0 else n - 1 - k), n, logit

    return draw


def draw_poisson(most):
    return lambda r: (np.floor(around(r, (m := decades(r, -12, most)) + 1, m**0.5)), m)


def draw_negative_binomial(most):
    def draw(rng):
        m, r = decades(rng, -6, most), decades(rng, -6, 18)
        return np.floor(around(rng, m + 1, min(m + m * m / r, 100 * m * m) ** 0.5)), m, r

    return draw


def normal_log_prob(z):
    return -z * z / 2 - log(2 * pi) / 2


def cauchy_log_prob(z):
    return -log(pi * (1 + z * z))


def cauchy_tail(z):
    return mp.acot(z) / pi


def gamma_log_prob(x, a, rate):
    return a * log(rate) + (a - 1) * log(x) - rate * x - loggamma(a)


def beta_log_prob(x, a, b):
    return (a - 1) * log(x) + (b - 1) * log1p(-x) - log_beta(a, b)


def binomial_log_prob(k, n, logit):
    return log_choose(n, k) - k * log1p(exp(-logit)) - (n - k) * log1p(exp(logit))


def poisson_log_prob(k, m):
    return k * log(m) - m - loggamma(k + 1)


def negative_binomial_log_prob(k, m, r):
    return -log(r + k) - log_beta(r, k + 1) - r * log1p(m / r) - k * log1p(r / m)


def beta_binomial_log_prob(k, n, a, b):
    return log_choose(n, k) + log_beta(k + a, n - k + b) - log_beta(a, b)


def binomial(n, logit):
    return dist.Binomial(n, logits=logit)


def normal_mass(a, b):
    return normal_tail(a) - normal_tail(b) if a > 0 else normal_tail(-b) - normal_tail(-a)


def draw_window(rng):
    low, width = signed(rng, -1, 2.5), decades(rng, -1, 1)
    return low + width * rng.uniform(0.1, 0.9), low, low + width, rng.normal()


def log_rounding(x, shape, _):
    """The score of a huge shape is a small difference of logarithms, each of them rounded."""
    return 1e-13 * shape


def integrate_log_density(log_density, start, stop):
    """The log integral over an interval on which the density is greatest at `start`."""
    sign, peak = mp.sign(stop - start), log_density(start)
    slope = abs(mp.diff(log_density, start)) + mp.sqrt(abs(mp.diff(log_density, start, 2))) + 1
    offsets = [x / slope for x in (0, 1, 4, 16, 64, 256) if x / slope < abs(stop - start)]
    end = min(abs(stop - start), 1024 / slope)
    total = mp.quad(lambda t: exp(log_density(start + sign * t) - peak), [*offsets, end])
    return peak + log(total)


def skew_normal_log_prob(z, shape):
    return log(2 * normal_tail(-shape * z)) + normal_log_prob(z)


def zero_inflated_log_prob(k, rate, logit):
    return log((exp(logit) * (k == 0) + exp(poisson_log_prob(k, rate))) / (1 + exp(logit)))


FAMILIES = {
    "HalfStudentT": Family(
        dist.HalfStudentT,
        lambda r: (decades(r, *r.choice([(-100, 1), (-2, 2), (0, 200)])), decades(r, -3, 5)),
        lambda z, df: -log_beta(df / 2, 0.5) - log(df / 4) / 2 - (df + 1) / 2 * log1p(z * z / df),
        lambda z, df: beta_tails(mp.mpf(0.5), df / 2, z * z / (df + z * z), df / (df + z * z)),
    ),
    "SkewNormal": Family(
        lambda shape: dist.SkewNormal(0, 1, shape),
        lambda r: (signed(r, -4, 2), signed(r, -4, 4)),
        skew_normal_log_prob,
    ),
    "VonMises": Family(
        dist.VonMises,
        lambda r: (r.uniform(-3, 3), r.uniform(-3, 3), decades(r, -3, 6)),
        lambda x, loc, k: k * mp.cos(x - loc) - log(2 * pi * mp.besseli(0, k)),
    ),
    "ZeroInflated": Family(
        lambda rate, logit: dist.ZeroInflated(dist.Poisson(rate), logits=logit),
        lambda r: (count(r, 1) * r.integers(2), decades(r, -10, 3), signed(r, -2, 2.3)),
        zero_inflated_log_prob,
        fixed=1,
        is_absolute=True,
    ),
    "Hurdle": Family(
        lambda mean, dispersion: dist.Hurdle(dist.NegativeBinomial(mean, dispersion), 0.5),
        lambda r: (1 + count(r, 3), decades(r, -30, 3), decades(r, -6, 6)),
        lambda k, m, r: negative_binomial_log_prob(k, m, r) - log(2 - 2 * (1 + m / r) ** -r),
        fixed=1,
        is_absolute=True,
    ),
    "Normal": location_scale(dist.Normal, normal_log_prob, normal_tail, 8),
    "Cauchy": location_scale(dist.Cauchy, cauchy_log_prob, cauchy_tail, 180),
    "Logistic": location_scale(
        dist.Logistic, lambda z: -z - 2 * log1p(exp(-z)), lambda z: 1 / (1 + exp(z)), 8
    ),
    "Laplace": location_scale(dist.Laplace, lambda z: -abs(z) - log(2), lambda z: exp(-z) / 2, 8),
    "StudentT": Family(
        dist.StudentT,
        lambda r: (signed(r, *r.choice([(-8, 1), (0, 200)], p=[0.8, 0.2])), decades(r, -3, 5)),
        lambda z, df: -log_beta(df / 2, 0.5) - log(df) / 2 - (df + 1) / 2 * log1p(z * z / df),
        lambda z, df: symmetric(z, t_tail(df)),
    ),
    "StudentT, huge df": Family(
        dist.StudentT,
        lambda r: (signed(r, -2, 3), decades(r, 5, 25)),
        lambda z, df: -log_beta(df / 2, 0.5) - log(df) / 2 - (df + 1) / 2 * log1p(z * z / df),
    ),
    "HalfNormal": folded(
        dist.HalfNormal, normal_log_prob, lambda z: mp.erf(z / mp.sqrt(2)), normal_tail, 8
    ),
    "HalfCauchy": folded(
        dist.HalfCauchy, cauchy_log_prob, lambda z: 2 * mp.atan(z) / pi, cauchy_tail, 200
    ),
    "LogNormal": Family(
        dist.LogNormal,
        lambda r: (np.exp(signed(r, -1, 2.5)), signed(r, -1, 2), decades(r, -2, 2)),
        lambda x, m, s: normal_log_prob((log(x) - m) / s) - log(s * x),
        lambda x, m, s: symmetric((log(x) - m) / s, normal_tail),
    ),
    "Exponential": Family(
        dist.Exponential,
        lambda r: (decades(r, -30, 3) / (rate := decades(r, -100, 100)), rate),
        lambda x, rate: log(rate) - rate * x,
        lambda x, rate: hazard_tails(rate * x),
    ),
    "Weibull": Family(
        dist.Weibull,
        lambda r: ((s := decades(r, -30, 30)) * decades(r, -8, 1), decades(r, -3, 2), s),
        lambda x, k, s: log(k / s) + (k - 1) * log(x / s) - (x / s) ** k,
        lambda x, k, s: hazard_tails((x / s) ** k),
    ),
    "Gamma": Family(
        dist.Gamma, draw_gamma(3.5), gamma_log_prob, lambda x, a, b: gamma_tails(a, b * x)
    ),
    "Gamma, huge shape": Family(dist.Gamma, draw_gamma(11), gamma_log_prob, floor=log_rounding),
    "InverseGamma": Family(
        dist.InverseGamma,
        lambda r: (1 / (case := draw_gamma(3)(r))[0], *case[1:]),
        lambda x, a, b: gamma_log_prob(1 / x, a, b) - 2 * log(x),
        lambda x, a, b: gamma_tails(a, b / x)[::-1],
    ),
    "Beta": Family(
        dist.Beta, draw_beta(3.5), beta_log_prob, lambda x, a, b: beta_tails(a, b, x, 1 - x)
    ),
    "Beta, huge shapes": Family(dist.Beta, draw_beta(11), beta_log_prob),
    "Bernoulli": Family(
        lambda logit: dist.Bernoulli(logits=logit),
        lambda r: (r.integers(2), signed(r, -10, 3)),
        lambda k, logit: -log1p(exp((1 - 2 * k) * logit)),
        fixed=1,
    ),
    "Binomial": Family(
        binomial,
        draw_binomial(3.5),
        binomial_log_prob,
        lambda k, n, t: beta_tails(k + 1, n - k, 1 / (1 + exp(-t)), 1 / (1 + exp(t)))[::-1],
        fixed=2,
    ),
    "Binomial, huge count": Family(binomial, draw_binomial(12), binomial_log_prob, fixed=2),
    "BetaBinomial": Family(
        dist.BetaBinomial,
        lambda r: (np.floor((n := count(r, 5) + 1) * r.random()), n, *10 ** r.uniform(-6, 12, 2)),
        beta_binomial_log_prob,
        fixed=2,
        is_absolute=True,
    ),
    "Poisson": Family(
        dist.Poisson, draw_poisson(3), poisson_log_prob, lambda k, m: gamma_tails(k + 1, m)[::-1], 1
    ),
    "Poisson, huge count": Family(dist.Poisson, draw_poisson(12), poisson_log_prob, fixed=1),
    "NegativeBinomial": Family(
        dist.NegativeBinomial, draw_negative_binomial(12), negative_binomial_log_prob, fixed=1
    ),
    "NegativeBinomial, tails": Family(
        dist.NegativeBinomial,
        lambda r: (count(r, 3), decades(r, -3, 2), decades(r, -2, 4)),
        negative_binomial_log_prob,
        lambda k, m, r: beta_tails(r, k + 1, r / (r + m), m / (r + m)),
        fixed=1,
    ),
    "Geometric": Family(
        dist.Geometric,
        lambda r: (count(r, 12), decades(r, -20, 0)),
        lambda k, p: log(p) + k * log1p(-p),
        lambda k, p: hazard_tails(-(k + 1) * log1p(-p)),
        fixed=1,
    ),
    "Categorical": Family(
        lambda a, b: dist.Categorical(logits=[a, b, 0.0]),
        lambda r: (r.integers(3), signed(r, -2, 2), signed(r, -2, 2)),
        lambda k, *t: -log(sum(exp(each - (*t, 0)[int(k)]) for each in (*t, 0))),
        fixed=1,
    ),
    "OrderedLogistic": Family(
        lambda eta, gap: dist.OrderedLogistic(eta, [0.0, gap]),
        lambda r: (1, signed(r, -2, 2), decades(r, -12, 2)),
        lambda k, eta, gap: log(1 / (1 + exp(eta - gap)) - 1 / (1 + exp(eta))),
        fixed=1,
    ),
    "Dirichlet": Family(
        lambda a, b: dist.Dirichlet([a, b]),
        lambda r: (0.25, (a := decades(r, -8, 11)), around(r, 3 * a, a**0.5)),
        beta_log_prob,
        fixed=1,
        floor=log_rounding,
    ),
    "Truncated": Family(
        lambda low, high, loc: dist.Truncated(dist.Normal(loc, 1.0), low, high),
        draw_window,
        lambda x, a, b, m: normal_log_prob(x - m) - log(normal_mass(a - m, b - m)),
    ),
}


def exact(family, case):
    """Each quantity, followed by its derivatives with respect to the log of each argument."""

    def quantities(arguments):
        both = family.log_tails(*arguments) if family.log_tails else ()
        return mp.matrix([family.log_prob(*arguments), *both])

    with mp.workdps(130):
        case, step = [mp.mpf(float(value)) for value in case], mp.mpf(10) ** -30
        columns = [quantities(case)]
        for i in range(family.fixed, len(case)):
            moved = quantities([*case[:i], case[i] * (1 + step), *case[i + 1 :]])
            columns.append((moved - columns[0]) / step)
        return np.array([[float(value) for value in column] for column in columns]).T


@pytest.mark.parametrize("name", FAMILIES)
def test_values_and_gradients_match_mpmath(name, run):
    family, rng = FAMILIES[name], np.random.default_rng(list(name.encode()))
    cases = np.array([family.draw(rng) for _ in range(CASES)], float)

    def quantities(case):
        x, law = case[0], family.make(*case[1:])
        x = [x, 1 - x] if law.event_shape else x
        return jax.numpy.array([law.log_prob(x), *(law.log_tails(x) if family.log_tails else ())])

    def found(case):
        value, pull_back = jax.vjp(quantities, case)
        (gradients,) = jax.vmap(pull_back)(np.eye(len(value)))
        return jax.numpy.column_stack([value, (gradients * case)[:, family.fixed :]])

    missed = []
    for case, ours in zip(cases, run(jax.vmap(found), cases), strict=True):
        truth = exact(family, case)
        # Rounding an argument in its last place moves a result by this much, so none can do better.
        noise = 1e-14 * abs(truth[:, 1:]).max(1, keepdims=True) + 1e-13 * family.is_absolute
        # A gradient may underflow although its product with the argument does not.
        noise += 1e-300 * max(abs(case).max(), 1)
        allowed = np.array([1e-9] + [1e-8] * (truth.shape[1] - 1)) * abs(truth) + noise
        allowed[:, 1:] += family.floor(*case)
        if not (abs(ours - truth) <= allowed).all():
            missed.append(f"{case.tolist()} gave {ours.tolist()}, off by {(ours - truth).tolist()}")
    assert not missed, "\n".join(missed)


def test_skew_normal_tails_match_mpmath(run):
    """Each case is the smaller tail, integrated from z away from the mode."""
    cases = [(-1e-3, 1e4), (-0.3, 0.2), (-30, 5), (-8, -3), (2, 1e-3), (40, 100), (0, 2), (3, -9)]
    z, shape = np.transpose(cases)
    lower, upper = run(lambda z, shape: dist.SkewNormal(0, 1, shape).log_tails(z), z, shape)
    with mp.workdps(25):
        expected = [
            integrate_log_density(
                partial(skew_normal_log_prob, shape=mp.mpf(a)),
                mp.mpf(x),
                mp.inf * (1 if x > 0 else -1),
            )
            for x, a in cases
        ]
    np.testing.assert_allclose(np.where(z > 0, upper, lower), np.array(expected, float), 1e-11)


def test_von_mises_tails_match_mpmath(run):
    """In each case the density falls from x to −π."""
    cases = [
        (-1e-3, 0, 1e8),
        (-2, 0, 1e4),
        (-3.1, -0.5, 30),
        (-1, -0.5, 0.5),
        (-3.14, 0, 0),
        (-1, 0, 20),
    ]
    actual = run(lambda x, loc, k: dist.VonMises(loc, k).log_cdf(x), *np.transpose(cases))
    with mp.workdps(25):
        expected = [
            integrate_log_density(lambda t, loc=loc, k=k: k * mp.cos(t - loc), mp.mpf(x), -pi)
            - log(2 * pi * mp.besseli(0, k))
            for x, loc, k in cases
        ]
    np.testing.assert_allclose(actual, np.array(expected, float), 1e-11)
