"""`jax.jit` with the settings and compiler options that suit each device."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

from jaxbayes._jaxpr import config


def is_cpu_backend() -> bool:
    return config.get_platform() == "cpu"


@functools.cache
def get_core_count() -> int:
    """How many cores this process may use."""
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return len(usable) or os.cpu_count() or 1


def jit_for_device[F: Callable[..., Any]](
    function: F, long_sums: bool = False, **options: Any
) -> Any:
    """`jax.jit`, with the compiler options that suit loops over small arrays.

    With `long_sums`, XLA goes on summing in a tree, which vectorises the logarithms in the terms.
    """
    if is_cpu_backend():
        cpu = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_prefer_vector_width": 512}
        # A short sum is slower in a tree, and only float32 needs one.
        if jax.config.jax_enable_x64 and not long_sums:
            cpu["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
        options["compiler_options"] = cpu | options.get("compiler_options", {})
    return jit_function(function, **options)


def jit_large_program(function: Callable[..., Any], long_sums: bool = False) -> Any:
    """`jit_for_device` for hundreds of small kernels: they compile sooner, and run in sequence.

    On a crossed logistic model this took a quarter less time to compile, and half as long to run.
    """
    options = {
        "xla_backend_optimization_level": 1,
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_enable_concurrency_optimized_scheduler": False,
    }
    return jit_for_device(function, long_sums, compiler_options=options if is_cpu_backend() else {})


def jit_function(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, traced under the settings that the library's code requires."""

    @functools.wraps(function)
    def configured(*arguments: Any) -> Any:
        with config.allow_promotion(), use_full_precision():
            return function(*arguments)

    return jax.jit(configured, **options)


def jit_for_single_use(function: Callable[..., Any]) -> Any:
    """For a program that runs once in a call, whose compile time matters more than its speed."""
    return jit_function(function, compiler_options={"xla_backend_optimization_level": 0})


def use_full_precision() -> AbstractContextManager[Any]:
    """Trace under this: a GPU would round float32 products to 10 bits, and spoil an accept step.

    A CPU never rounds them, but takes a much slower path if it is told not to.
    """
    return nullcontext() if is_cpu_backend() else jax.default_matmul_precision("highest")
