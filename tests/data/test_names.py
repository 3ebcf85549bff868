"""Names that ArviZ, xarray or HDF5 reserve are exported safely, or rejected with the model."""

import arviz as az
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist


@pytest.mark.parametrize(
    ("name", "dim"),
    [("x_dim_0", "summary"), ("a/b", "x_dim_0"), ("label_", "label"), ("sample", "ci_bound")],
)
def test_colliding_names_are_summarized_and_saved(name, dim, tmp_path):
    model = jb.Model({"x": dist.Normal(0, 1).expand(2), name: dist.Normal(0, 1)}, dims={name: dim})
    density, rng = jb.build_log_density(model, {}, {dim: list("pqr")}), np.random.default_rng(0)
    variables = {"x": rng.normal(size=(2, 20, 2)), name: rng.normal(size=(2, 20, 3))}
    draws = jb.Draws.from_target(density, variables)
    assert list(draws.summary().index) == density.get_labels("x", name)
    assert len(az.summary(draws.to_arviz())) == 5
    draws.save(tmp_path / "draws.nc")
    loaded = jb.load(tmp_path / "draws.nc")
    np.testing.assert_array_equal(loaded[name], variables[name])
    assert loaded.coords[dim].tolist() == list("pqr")


@pytest.mark.parametrize("name", ["chain", "draw", "", ".", "a\0", "_nc4_non_coord_a"])
def test_reserved_parameter_name_raises_input_error(name):
    with pytest.raises(jb.InputError, match="Rename"):
        jb.Model({name: dist.Normal(0, 1)})


def test_variables_named_like_summary_dims_are_summarized():
    prior = {"summary": dist.Normal(0, 1).expand(2), "ci_bound": dist.Normal(0, 1)}
    density, rng = jb.build_log_density(jb.Model(prior)), np.random.default_rng(0)
    variables = {"summary": rng.normal(size=(2, 20, 2)), "ci_bound": rng.normal(size=(2, 20))}
    draws = jb.Draws.from_target(density, variables)
    assert list(draws.summary().index) == ["summary[0]", "summary[1]", "ci_bound"]
    assert list(draws.summary("~summary").index) == list(draws.summary("ci_bound").index)
    assert list(draws.summary("ci_bound", fmt="long").columns) == ["ci_bound"]


def test_unstorable_dim_or_data_name_raises_input_error():
    with pytest.raises(jb.InputError, match="netCDF"):
        jb.Model({"a": dist.Normal(0, 1)}, dims={"a": "."})
    with pytest.raises(jb.InputError, match="netCDF"):
        jb.build_log_density(jb.Density(lambda a, data: -a * data["."], 0.0), {".": 1.0})
