"""What happens around one call of a module or an op: forward taps run, and gradient probes are planted."""

from typing import Any

import torch
from torch import Tensor

from runner.hooks import nest, private
from runner.hooks.gradients import GradientHooks, Probe
from runner.hooks.recorder import Recorder
from runner.hooks.taps import Tap, Visit
from runner.hooks.terms import Span


class Call:
    """Make one before the call, pass on its `args` and `kwargs`, and give the result to `end`."""

    def __init__(
        self,
        recorder: Recorder,
        gradients: GradientHooks,
        visit: Visit,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        in_place: bool,
    ) -> None:
        self.args, self.kwargs = args, kwargs
        self._recorder, self._gradients, self._visit = recorder, gradients, visit
        self._inputs: list[tuple[str, Tensor]] = []
        self._probes: list[Probe] = []
        self._overwritten: Tensor | None = None
        self._start = 0
        self._versions: dict[int, int] = {}  # of the inputs, by id
        if visit.plan.needs_inputs:
            self._begin(in_place)

    def _begin(self, in_place: bool) -> None:
        plan, when, _ = self._visit
        arguments = nest.arguments(self.args, self.kwargs)
        given = nest.tensors(arguments)
        changes = self._run(plan.input, given)
        self._inputs = [(slot, changes.get(slot, tensor)) for slot, tensor in given]
        if plan.grad_input:
            self._probes = self._gradients.probes(plan.grad_input, self._inputs, when)
            self._start = private.next_node_number()
        if plan.changes_backward and torch.is_grad_enabled():
            self._versions = {id(t): private.version_of(t) for _, t in self._inputs if t.requires_grad}
        if given and (plan.bypasses or (in_place and plan.changes_forward)):
            # The call works on a copy. If it works in place, its caller may rely on that, so `end` copies back.
            slot, tensor = self._inputs[0]
            changes[slot] = tensor.clone()
            self._overwritten = given[0][1] if in_place else None
        if changes:
            arguments = nest.replaced(arguments, changes)
            self.args = tuple(arguments[index] for index in range(len(self.args)))
            self.kwargs = {name: arguments[name] for name in self.kwargs}

    def end(self, output: Any) -> Any:
        plan = self._visit.plan
        found = nest.tensors(output)
        changes = self._run(plan.output, found)
        if self._overwritten is not None and found:
            slot, result = found[0][0], changes.get(found[0][0], found[0][1])
            changes[slot] = result if result is self._overwritten else self._overwritten.copy_(result)
        if plan.has_gradients:
            if plan.changes_backward:
                self._separate(found, changes)
            self._plant([(slot, changes.get(slot, tensor)) for slot, tensor in found])
        return nest.replaced(output, changes) if changes else output

    def _run(self, taps: list[Tap], tensors: list[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """The tensors that the taps changed, by slot."""
        plan, when, again = self._visit
        changes: dict[str, Tensor] = {}
        if not taps or (again and not plan.changes_forward):
            return changes
        # `bypass` replaces one output with the first input: the first output, unless a slot is named.
        bypasses = [tap.spec for tap in taps if tap.spec.action == "bypass"] if plan.bypasses else []
        for index, (slot, tensor) in enumerate(tensors):
            bypassed = self._inputs and any(spec.slots or not index for spec in bypasses)
            source = self._inputs[0][1] if bypassed else None
            result = self._recorder.run(taps, tensor, when, slot, quiet=again, source=source)
            if result is not tensor:
                changes[slot] = result
        if not tensors:
            for tap in taps:
                tap.obstacle = f"its {tap.label.kind} holds no tensor"
        return changes

    def _separate(self, outputs: list[tuple[str, Tensor]], changes: dict[str, Tensor]) -> None:
        """A returned input needs a node of its own, or a change would reach a skip connection's gradient too."""
        for slot, tensor in outputs:
            tensor = changes.get(slot, tensor)
            if id(tensor) in self._versions and self._versions[id(tensor)] == private.version_of(tensor):
                changes[slot] = tensor.clone()

    def _plant(self, outputs: list[tuple[str, Tensor]]) -> None:
        plan, when, _ = self._visit
        if self._probes:
            tracked = [tensor for _, tensor in outputs if tensor.requires_grad]
            places = [place for tensor in tracked if (place := self._gradients.locate([], tensor))]
            span = Span(self._start, private.next_node_number(), places)
            for probe in self._probes:
                probe.span = span
        if plan.grad_output:
            self._probes += self._gradients.probes(plan.grad_output, outputs, when)
        self._gradients.plant(self._probes)
