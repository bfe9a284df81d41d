"""Numbers, small enough for a page. `unpack` in common.js reverses this."""

import base64
import gzip
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_LARGEST = 3e38  # a float32 that stays finite when rounded


def pack(values: ArrayLike, bits: int = 23) -> dict[str, Any]:
    """As float32 rounded to `bits` of mantissa, each byte in a plane of its own, which compresses far better."""
    array = np.asarray(values)
    whole = np.where(np.isfinite(array), np.clip(array, -_LARGEST, _LARGEST), np.nan).astype("<f4").ravel().view("<u4")
    dropped = 23 - bits
    rounded = (whole + (1 << dropped >> 1)) >> dropped << dropped
    return {"shape": array.shape, "packed": compress(rounded.view(np.uint8).reshape(-1, 4).T.tobytes())}


def compress(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, compresslevel=4, mtime=0)).decode()


def size(content: Any) -> int:
    """The characters of all packed arrays within."""
    if isinstance(content, dict):
        return len(content["packed"]) if "packed" in content else sum(map(size, content.values()))
    return 0
