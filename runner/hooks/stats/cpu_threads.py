"""The CPU kernel on torch's own OpenMP threads, for large tensors.

Those threads are awake between two ops, and each still has its part of the tensor in its cache. A pool of our
own would have to fight them for the cores.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba import types

from runner.hooks.stats.cpu_kernel import compiled, of_bfloat16, of_float32, pointer

PIECE = 2**15  # the least that is worth a thread
MOST_PIECES = 64

_thread = types.ExternalFunction("omp_get_thread_num", types.int32())
_threads = types.ExternalFunction("omp_get_num_threads", types.int32())
_parallel = types.ExternalFunction("GOMP_parallel", types.void(types.int64, types.int64, types.int32, types.int32))


def _work(job_address: Any) -> None:
    """Each thread runs this. The pieces do not depend on the number of threads, so neither does the result."""
    address, count, width, pieces, out = numba.carray(job_address, 5, np.int64)
    results = numba.carray(pointer(out), (pieces, 8), np.float64)
    for piece in range(pieces * _thread() // _threads(), pieces * (_thread() + 1) // _threads()):
        start, stop = count * piece // pieces, count * (piece + 1) // pieces
        first = address + start * width
        found = of_float32(first, stop - start) if width == 4 else of_bfloat16(first, stop - start)
        for column in range(8):
            results[piece, column] = found[column]


@compiled
def _in_pieces(work: int, address: int, count: int, width: int, threads: int) -> Any:
    pieces = min(count // PIECE, MOST_PIECES)
    results = np.empty((pieces, 8))
    job = np.array([address, count, width, pieces, np.int64(results.ctypes.data)])
    _parallel(work, np.int64(job.ctypes.data), np.int32(threads), np.int32(0))
    size, mean, squares, low, high, zeros, nans, infs = [results[:, column] for column in range(8)]
    centre = (size * mean).sum() / job[1]  # `job` is used here so that it outlives the call above
    spread = (squares + size * (mean - centre) ** 2).sum()
    return float(count), centre, spread, low.min(), high.max(), zeros.sum(), nans.sum(), infs.sum()


def load(library_path: str) -> Callable[[int, int, int, int], Sequence[float]] | None:
    """A function of address, count, bytes per value and threads; None if that library does not use OpenMP."""
    library = ctypes.CDLL(library_path)
    for function in (_thread, _threads, _parallel):
        if not hasattr(library, function.symbol):
            return None
        address = ctypes.cast(getattr(library, function.symbol), ctypes.c_void_p).value
        llvmlite.binding.add_symbol(function.symbol, address)
    work = compiled(_work, types.void(types.voidptr))
    return lambda *args: _in_pieces(work.address, *args)
