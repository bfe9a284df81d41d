"""A loop may clip with hooks of its own, as in `p.register_hook(lambda g: g.clamp(-1, 1))`.

Then `.grad` never holds the whole gradient. So we look at what goes into such a hook, for the length of a pass.
"""

import functools
from collections.abc import Callable, Iterable

from torch import Tensor

from runner.torch_compat import private
from runner.torch_compat.boundary import Boundary

Hook = Callable[[Tensor], Tensor | None]


class UsersHooks:
    def __init__(self, boundary: Boundary) -> None:
        # By the id of a parameter whose gradient a hook has changed: what it would be without. None if that is lost.
        self.unchanged: dict[int, Tensor | None] = {}
        self._boundary = boundary
        self._wrapped: list[tuple[dict[int, Hook], int, Hook]] = []

    def begin_pass(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            before_sum, after_sum = private.gradient_hooks(parameter)
            if not (before_sum or after_sum):
                continue
            if parameter.grad is None:
                self.unchanged.pop(id(parameter), None)
            for number, key in enumerate(before_sum):
                self._wrap(before_sum, key, functools.partial(self._before_sum, parameter, not number))
            for key in after_sum:
                self._wrap(after_sum, key, self._after_sum)

    def end_pass(self) -> None:
        while self._wrapped:
            table, key, hook = self._wrapped.pop()
            if key in table:
                table[key] = hook

    def _wrap(self, table: dict[int, Hook], key: int, around: Callable[[Hook, Tensor], Tensor | None]) -> None:
        self._wrapped.append((table, key, table[key]))
        table[key] = functools.partial(around, table[key])

    def _before_sum(self, parameter: Tensor, is_first: bool, hook: Hook, gradient: Tensor) -> Tensor | None:
        version = private.version_of(gradient)
        result = hook(gradient)
        self._boundary.call(self._compare, parameter, is_first, gradient, version, result)
        return result

    def _compare(self, parameter: Tensor, is_first: bool, given: Tensor, version: int, result: Tensor | None) -> None:
        key, gradient = id(parameter), given.detach()
        if private.version_of(given) != version:
            self.unchanged[key] = None
        elif key in self.unchanged:
            if is_first and (so_far := self.unchanged[key]) is not None:
                self.unchanged[key] = so_far + gradient
        elif result is not None and result is not given:
            # DDP goes on to average what the hook has returned, and never what it was given.
            whole = gradient if parameter.grad is None else parameter.grad.detach() + gradient
            self.unchanged[key] = None if private.has_other_ranks() else whole

    def _after_sum(self, hook: Hook, parameter: Tensor) -> Tensor | None:
        gradient = parameter.grad
        version = 0 if gradient is None else private.version_of(gradient)
        result = hook(parameter)
        if parameter.grad is not None and (parameter.grad is not gradient or private.version_of(gradient) != version):
            self.unchanged[id(parameter)] = None
        return result
