"""An object in a new Python process, whose methods are called through a pipe with a timeout."""

import importlib
import os
import subprocess
import sys
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


class WorkerError(Exception):
    """The worker process exited. Its traceback, if any, is on standard error."""


class Worker:
    """Constructs `class_path(*arguments)` in a new process with no persistent compilation cache.

    The process imports `jaxbayes` from `checkout`, and `benchmarks` from this checkout.

    Attributes:
        start_time: The `time.perf_counter()` at which the process was started.
    """

    def __init__(self, class_path, *arguments, checkout=CHECKOUT):
        self._connection, child_connection = Pipe()
        descriptor = child_connection.fileno()
        environment = os.environ | {
            "JAX_ENABLE_COMPILATION_CACHE": "0",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several workers share one GPU.
        }
        command = [sys.executable, "-m", __name__, str(descriptor), str(Path(checkout).resolve())]
        self.start_time = time.perf_counter()
        self._process = subprocess.Popen(
            command, pass_fds=[descriptor], env=environment, cwd=CHECKOUT
        )
        child_connection.close()
        self._connection.send((class_path, arguments))

    def call(self, method_name, *arguments, timeout=None):
        """Return the method's result. After `timeout` seconds, kill the process and raise."""
        try:
            self._connection.send((method_name, arguments))
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError) as error:
            raise WorkerError(f"The worker exited in {method_name}.") from error
        self.close()
        raise TimeoutError(f"{method_name} exceeded timeout={timeout} s.")

    def close(self):
        self._process.kill()
        self._process.wait()
        self._connection.close()


def serve_calls(connection, checkout):
    sys.path.insert(0, checkout)  # `benchmarks` is already imported, so it keeps its path.
    class_path, arguments = connection.recv()
    module_name, class_name = class_path.rsplit(".", 1)
    instance = getattr(importlib.import_module(module_name), class_name)(*arguments)
    while True:
        method_name, arguments = connection.recv()
        connection.send(getattr(instance, method_name)(*arguments))


if __name__ == "__main__":
    serve_calls(Connection(int(sys.argv[1])), sys.argv[2])
