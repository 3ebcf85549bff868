"""The module path of `Size` in pickles of `Draws` from versions up to 0.2.0."""

from jaxbayes.data.reading import Size as Size
