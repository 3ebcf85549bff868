from .base import Kernel as Kernel
