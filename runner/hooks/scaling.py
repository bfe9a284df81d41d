"""Which backward passes carry a GradScaler's factor: those that begin at what its `scale` has returned."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.graph import GradientEdge

from runner.torch_compat import nest, private
from runner.torch_compat.private import Node


class Scale(NamedTuple):
    scaler: GradScaler
    factor: Tensor  # on its device


def scale_of(scaler: GradScaler) -> Scale | None:
    """As it is now: `update` overwrites the scaler's own."""
    factor = private.loss_scale(scaler)
    return None if factor is None else Scale(scaler, factor.clone())


class Scaling:
    def __init__(self) -> None:
        self._has_marked = False

    def mark(self, scaler: GradScaler, scaled: object) -> None:
        for _, tensor in nest.tensors(scaled):
            node: Node = tensor.grad_fn
            if node is not None:
                node.metadata[self] = scale_of(scaler)
                self._has_marked = True

    def of_pass(self, roots: Sequence[Tensor | GradientEdge]) -> Scale | None:
        """A loop may divide or add what it has scaled. A sum that is only partly scaled has no one scale."""
        if not self._has_marked:
            return None
        found: Scale | None = None
        waiting: list[Node] = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
        seen = set()
        while waiting:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            if scale := node.metadata.get(self):
                if found and found.scaler is not scale.scaler:
                    return None
                found = scale
            elif node.next_functions:
                waiting += [source for source, _ in node.next_functions]
            else:  # a weight, on a way that met no scale
                return None
        return found
