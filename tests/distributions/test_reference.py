import json

import jax
import numpy as np

from jaxbayes import distributions as dist


def numbers(values):
    return {name: np.array(value, float) for name, value in values.items() if value is not None}


def evaluate(case, parameters, x):
    method, _, name = case["quantity"].removeprefix("d_").partition("/d_")

    def value(parameters):
        law = getattr(dist, case.get("base", case)["family"])(**parameters)
        if "base" in case:
            law = getattr(dist, case["family"])(law, **numbers(case["params"]))
        return getattr(law, method)(x)

    if not name:
        return value(parameters)
    return jax.grad(lambda moved: value({**parameters, name: moved}))(parameters[name])


def test_every_reference_value_is_met(shared, run):
    cases = json.loads((shared / "reference" / "tails.json").read_text())
    inputs = [(numbers(c.get("base", c)["params"]), np.array(c["x"], float)) for c in cases]
    found = run(
        lambda inputs: [evaluate(c, *i) for c, i in zip(cases, inputs, strict=True)], inputs
    )
    missed = [
        (case, value)
        for case, value in zip(cases, found, strict=True)
        if not np.isclose(value, float(case["value"]), rtol=1e-9, atol=0)
    ]
    assert len(cases) == 64
    assert not missed
