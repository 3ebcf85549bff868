from .bayes.draws import StructuralDraws as StructuralDraws
from .factor.fit import FactorFit as FactorFit
from .factor.model import FactorAnalysis as FactorAnalysis
from .sem.fit import SEMFit as SEMFit
from .sem.model import SEM as SEM
from .simultaneous.fit import FullInformationFit as FullInformationFit
from .simultaneous.fit import LeastSquaresFit as LeastSquaresFit
from .simultaneous.model import SimultaneousEquations as SimultaneousEquations
