import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist

MODEL = jb.Model({"mu": dist.Normal(0, 1)}, {"y": lambda mu: dist.Normal(mu, 1)})


def test_table_and_plot():
    priors = {"firm": {}, "$vague^$": {"mu": dist.Normal(0, 3)}}
    result = jb.compare_priors(MODEL, {"y": 4.0}, priors=priors, seed=0)
    table = result.table(round_to="none").loc["mu"]
    assert list(table.index) == list(priors)
    assert (abs(table["mean"] - [2, 3.6]) < 4 * table["mcse_mean"]).all()

    ax = result.plot("mu")
    ax.figure.canvas.draw()
    laws = [stats.norm(2, 0.5**0.5), stats.norm(0, 1), stats.norm(3.6, 0.9**0.5), stats.norm(0, 3)]
    for line, law in zip(ax.lines, laws, strict=True):
        assert_allclose(line.get_ydata(), law.pdf(line.get_xdata()), atol=0.06)
    outline = ax.collections[0].get_paths()[0].vertices
    assert np.average(outline[:, 0], weights=outline[:, 1]) == pytest.approx(4, abs=0.1)
    plt.close(ax.figure)


def test_bad_priors_are_refused_before_any_sampling():
    with pytest.raises(jb.InputError, match="Did you mean 'mu'"):
        jb.compare_priors(MODEL, {"y": 4.0}, priors={"a": {"mus": dist.Normal(0, 1)}}, seed=0)
    with pytest.raises(jb.InputError, match="must be a dict such as"):
        jb.compare_priors(MODEL, {"y": 4.0}, priors={"mu": dist.Normal(0, 1)}, seed=0)
