from jaxbayes.results.draws import Draws as Draws
