"""A few values of one weight tell whether a script has put other weights into its model, such as their average."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from runner.evidence.notebook import is_plain
from runner.torch_compat import private

_VALUES = 16


class Weights(NamedTuple):
    version: int
    values: Tensor | None

    def differ_from(self, other: "Weights") -> Tensor | bool:
        now, then = self.values, other.values
        if now is None or then is None or (now.shape, now.device) != (then.shape, then.device):
            return False
        return (now != then).any()


NO_WEIGHTS = Weights(0, None)


class Witness:
    """It goes by the weight's module and name, since a script may put another tensor in its place."""

    def __init__(self) -> None:
        self.as_trained = NO_WEIGHTS
        self._module: weakref.ref[nn.Module] | None = None
        self._name = ""

    def after_update(self, models: Iterable[nn.Module]) -> None:
        if (weight := self._weight()) is None or weight.grad is None:
            for module in (each for model in models for each in model.modules()):
                own = module.named_parameters(recurse=False)
                if moved := [name for name, each in own if is_plain(each) and each.numel() and each.grad is not None]:
                    self._module, self._name = weakref.ref(module), moved[0]
                    break
        self.as_trained = self.now()

    def now(self) -> Weights:
        weight = self._weight()
        if weight is None:
            return NO_WEIGHTS
        first = weight.detach()[(0,) * (weight.dim() - 1)][:_VALUES] if weight.dim() else weight.detach()
        return Weights(private.version_of(weight), first.clone())

    def _weight(self) -> Tensor | None:
        module = self._module() if self._module else None
        weight = None if module is None else dict(module.named_parameters(recurse=False)).get(self._name)
        return weight if weight is not None and is_plain(weight) and weight.numel() else None
