"""Models inside pickled draws."""

import pickle
from functools import cached_property

from jaxbayes.errors import Error


class PickledModel[T]:
    """A model serialized with cloudpickle, and deserialized on first use.

    The draws around it then pass through any pickler, lambdas or not, and still open where the
    model cannot be restored: under another Python version, or without the module that defines it.
    """

    def __init__(self, value: T) -> None:
        import cloudpickle

        self._payload, self._failure = b"", ""
        try:
            self._payload = cloudpickle.dumps(value)
        except Exception as error:  # A user's object may raise anything from __reduce__.
            self._failure = repr(error)

    def __getstate__(self) -> dict[str, bytes | str]:
        return {"_payload": self._payload, "_failure": self._failure}

    @cached_property
    def value(self) -> T:
        failure = self._failure
        if not failure:
            try:
                return pickle.loads(self._payload)
            except Exception as error:
                failure = repr(error)
        raise Error(
            f"The model of these draws did not survive pickling: {failure}. Call "
            f"draws.save(path), and attach the model with jb.load(path, model)."
        )


def pickle_model[T](value: T | PickledModel[T]) -> PickledModel[T]:
    return value if isinstance(value, PickledModel) else PickledModel(value)


def unpickle_model[T](value: T | PickledModel[T]) -> T:
    return value.value if isinstance(value, PickledModel) else value
