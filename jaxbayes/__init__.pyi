from . import distributions as distributions
from . import supports as supports
from .errors import ConvergenceWarning as ConvergenceWarning
from .errors import Error as Error
from .errors import InputError as InputError
from .errors import NoMaximumError as NoMaximumError
from .errors import NotIdentifiedError as NotIdentifiedError
