from jaxbayes.results.context import Context as Context
