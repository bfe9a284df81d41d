"""See the functions that a module's own `forward` calls, under one name each."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from runner.errors import RunnerError, suggest
from runner.hooks import private

_SYNONYMS = {
    "truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub",
    "floordiv": "floor_divide", "concat": "cat", "concatenate": "cat", "clip": "clamp", "negative": "neg",
}  # fmt: skip
_OPERATORS = (
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)
# These ask about a tensor, or steer autograd. They compute nothing, so "*" passes over them.
_NOT_OPS = frozenset({
    "get", "set", "len", "bool", "int", "index", "iter", "repr", "format", "hash", "contains", "size", "dim",
    "ndimension", "numel", "nelement", "stride", "item", "tolist", "numpy", "data_ptr", "element_size",
    "storage_offset", "untyped_storage", "backward", "register_hook", "retain_grad", "requires_grad",
    "set_grad_enabled", "get_device",
})  # fmt: skip
_modes: "weakref.WeakSet[OpMode]" = weakref.WeakSet()

Handler = Callable[[str, bool, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def normalise(name: str) -> tuple[str, bool]:
    """The plain name, and whether this spelling works in place: `add_`, `__iadd__` and `__radd__` are `add`."""
    plain, in_place = name.strip("_"), name.endswith("_") and not name.endswith("__")
    if name.startswith("__") and plain[:1] in ("i", "r") and plain[1:] in _OPERATORS:
        plain, in_place = plain[1:], plain[0] == "i"
    return _SYNONYMS.get(plain, plain), in_place


def checked_name(name: str, optional: bool) -> str:
    plain = normalise(name.lower().rpartition(".")[2])[0]
    if plain == "*" or optional or plain in _known():
        return plain
    raise RunnerError(f"op '{name}' is not a torch function. {suggest(plain, sorted(_known()))}")


@functools.cache
def _known() -> frozenset[str]:
    homes = (torch, torch.Tensor, torch.nn.functional, torch.fft, torch.linalg, torch.special)
    names = {normalise(name)[0] for home in homes for name in dir(home)}
    return frozenset(names | {f"{m}_{n}" for m in ("fft", "linalg", "special") for n in dir(getattr(torch, m))})


class OpMode(TorchFunctionMode):
    """On only while its module's own code runs: a mode costs time, and turns off fused inference kernels."""

    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self._handle = handle
        self._entered = self._active = False
        self.traced = False  # by torch.compile: what it sees from then on are the compiler's ops, not the model's
        _modes.add(self)

    def resume(self) -> None:
        if not self._entered:
            TorchFunctionMode.__enter__(self)
        self._entered = self._active = True

    def pause(self) -> None:
        self._active = False
        if self._entered and private.top_function_mode() is self:  # else the model entered a mode above ours
            TorchFunctionMode.__exit__(self, None, None, None)
            self._entered = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            _mark_traced()
            return func(*args, **kwargs)
        name, in_place = normalise(getattr(func, "__name__", "").partition(".")[0])
        if not self._active or name in _NOT_OPS or name.startswith("is_"):
            return func(*args, **kwargs)
        return self._handle(name, in_place or kwargs.get("inplace") is True, func, args, kwargs)


def _mark_traced() -> bool:
    for mode in _modes:
        mode.traced = True
    return True


private.run_while_tracing(_mark_traced)
