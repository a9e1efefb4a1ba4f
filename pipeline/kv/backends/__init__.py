"""Attention back ends, and the choice between them."""

from pipeline import cpu
from pipeline.kv.backends.contract import Backend
from pipeline.kv.backends.reference import Reference
from pipeline.kv.format import Format


def fused_backends(form: Format) -> list[Backend]:
    """The kernels that serve this format on the current device, fastest first."""
    from pipeline.kv.backends import cuda

    if cpu.has_kernels():
        from pipeline.kv.backends import numba

        return [numba.Numba(form)] if numba.serves(form) else []
    return [cuda.Cuda(form)] if cuda.serves(form) else []


def choose_backend(form: Format) -> Backend:
    return next(iter(fused_backends(form)), None) or Reference()
