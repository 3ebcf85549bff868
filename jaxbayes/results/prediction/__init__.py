"""Prediction: new rows follow the model on the old and new rows together, given the old.

| module | step |
| --- | --- |
| `preparation` | apply `prepare`, and check it on the raw rows together |
| `labels`, `inputs` | read the new data, coded like the fitted data |
| `layout`, `densities` | decide which entries hold rows, and append them to the fitted ones |
| `comparison`, `joint` | evaluate and compare the distributions of two densities at a few draws |
| `checks` | the conditions under which the fit defines the new rows |
| `plan` | choose the new rows alone, or all the rows, or raise |
"""

from jaxbayes.results.prediction.plan import PredictionOptions, PredictionPlan, plan_prediction

__all__ = ["PredictionOptions", "PredictionPlan", "plan_prediction"]
