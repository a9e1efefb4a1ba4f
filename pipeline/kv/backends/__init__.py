"""Attention back ends, and the choice between them."""

import logging

import mlx.core as mx

from pipeline import cpu
from pipeline.kv.backends import cuda, portable, trial
from pipeline.kv.backends.contract import Backend
from pipeline.kv.backends.reference import Reference
from pipeline.kv.format import Format

log = logging.getLogger(__name__)

_passed: dict[tuple[type, Format], bool] = {}


def fused_backends(form: Format) -> list[Backend]:
    """The kernels that serve this format on the current device, fastest first."""
    if cpu.has_kernels():
        from pipeline.kv.backends import numba

        return [numba.Numba(form)] if numba.serves(form) else []
    if mx.default_device() == mx.cpu or not portable.serves(form):
        return []
    if mx.metal.is_available():
        return [portable.Portable(form, "metal")]
    shared = portable.Portable(form, "cuda")
    return [cuda.Cuda(form), shared] if cuda.serves(form) else [shared]


def choose_backend(form: Format) -> Backend:
    """The fastest that agrees with the reference, which is tried once in a process."""
    for backend in fused_backends(form):
        key = (type(backend), form)
        if key not in _passed:
            fault = trial.fault(backend, form)
            _passed[key] = fault is None
            if fault:
                log.warning("The %s attention kernel %s, so a slower path is used instead.", backend.name, fault)
        if _passed[key]:
            return backend
    return Reference()
