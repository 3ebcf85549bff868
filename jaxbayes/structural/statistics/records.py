"""The data of a structural fit, in the record that `Fit.save` writes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxbayes.results.manifest import Manifest, encode_coordinates
from jaxbayes.structural.ram.moments import Moments
from jaxbayes.structural.statistics.ordinal import OrdinalCoding
from jaxbayes.structural.statistics.patterns import Patterns
from jaxbayes.structural.statistics.samples import Sample, build_ordinal_sample

METADATA_FIELDS = ("positions", "has_means", "group_column", "origin", "unlabelled_count")


def encode_sample(sample: Sample) -> Manifest:
    index, coding = sample.index, sample.coding
    is_range = isinstance(index, range) or np.array_equal(index, np.arange(len(index)))
    record = {name: getattr(sample, name) for name in ("rows", "clusters", *METADATA_FIELDS)}
    record["label"] = None if sample.label is None else _encode_labels([sample.label])[0]
    record["index"] = len(index) if is_range else encode_coordinates(np.asarray(index))
    if coding is not None:
        record["categories"] = {name: _encode_labels(x) for name, x in coding.categories.items()}
        return record | {"predictors": list(coding.predictors)}
    return record | {
        "pattern_rows": sample.patterns.rows,
        "pattern_ones": sample.patterns.ones,
        "mean": sample.moments.mean,
        "covariance": sample.moments.covariance,
    }


def decode_sample(record: Manifest, names: Sequence[str]) -> Sample:
    """The statistics of ordinal items are recomputed, since Γ is much larger than the data."""
    rows, clusters, index = record["rows"], record.get("clusters"), record["index"]
    if "categories" in record:
        categories = {
            name: record["categories"][name] for name in names if name in record["categories"]
        }
        coding = OrdinalCoding(categories, record["predictors"])
        sample = build_ordinal_sample(rows, names, coding, clusters)
    else:
        patterns = Patterns(record["pattern_rows"], record["pattern_ones"])
        moments = Moments(record["mean"], record["covariance"])
        sample = Sample(patterns, moments, rows=rows, clusters=clusters)
    metadata = {name: record[name] for name in ("label", *METADATA_FIELDS) if name in record}
    index = range(index) if isinstance(index, int) else np.array(*index)
    return replace(sample, index=index, **metadata)


def _encode_labels(labels: Sequence[Any]) -> list[object]:
    return encode_coordinates(np.fromiter(labels, object, len(labels)))[0]
