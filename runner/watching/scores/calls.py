"""Follow each call of a model, and the losses on its output. Training has used it if a backward pass reaches it."""

import bisect
import collections
import dataclasses
import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from runner.evidence.notebook import is_plain
from runner.hooks.events import LossCall, Observer
from runner.hooks.session import Session
from runner.torch_compat import nest, private
from runner.torch_compat.private import Node
from runner.user_code import Source, user_source
from runner.watching.scores import objective, places, samples, tallies
from runner.watching.scores.call import Call, Scored
from runner.watching.scores.evaluating import Evaluating
from runner.watching.scores.objective import Maker, Objective, Returns
from runner.watching.scores.places import Place
from runner.watching.scores.tallies import RETURNED, Term

RECENT_CALLS = 3  # among which a loss looks for the one whose output it scores
PASSES_READ = 3  # a model's first, which show what its loss is made of
MOST_HELD_VALUES = 2**16  # Smaller inputs are kept until a loss asks for their fingerprints, which few calls need.
_MOST_TRIES = 3  # calls from one line after which no loss function has returned, as when an agent acts
_FEWEST_TARGETS = 16  # for their fingerprint to tell one batch from another


@dataclasses.dataclass
class Trained:
    """What we know of a model from the calls that trained it."""

    passes: int = 0
    objective: Objective | None = None
    data_slots: list[str] | None = None  # the inputs that no other model has made
    shape: tuple[int, ...] = ()  # of one sample of the first


class Calls(Observer):
    """It must hear of a pass before `Steps` does, which may end the step at that moment."""

    def __init__(self, session: Session) -> None:
        self.evaluating = Evaluating()
        self.wants_prints = True  # of the calls that train
        self.reached: list[Call] = []
        self.models: weakref.WeakKeyDictionary[nn.Module, Trained] = weakref.WeakKeyDictionary()
        self.training_places: set[Place] = set()
        self._session = session
        self._recent: collections.deque[Call] = collections.deque()
        self._undecided: list[Call] = []  # those with a graph
        self._latest: Call | None = None  # while it runs
        self._loader = 0
        self._loaders, self._next_loader = WeakIdKeyDictionary(), itertools.count(1)
        self._returns = Returns(session.boundary)
        self._tries: collections.Counter[Source | None] = collections.Counter()
        session.patches.callback(self._returns.stop)

    def loader_starting(self, loader: DataLoader[Any]) -> None:
        self._loader = self._loaders.setdefault(loader, next(self._next_loader))  # An id would be used again.

    def forward_began(self, module: nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        self._returns.stop()
        before = self._recent[-1] if self._recent else None
        model = self._session.layout.model_of(module)
        call = self._latest = self._add(model, torch.is_grad_enabled() and module.training)
        given = nest.tensors(nest.arguments(args, dict(kwargs)))
        tensors = {slot: each for slot, each in given if is_plain(each) and each.dim() and each.numel()}
        call.shape = tuple(next(iter(tensors.values())).shape) if tensors else ()
        alike = {slot: each for slot, each in tensors.items() if len(each) == call.size}
        call.slots = [slot for slot, each in alike.items() if each.grad_fn is None]
        trained = self.models.get(model)
        slots = call.slots if trained is None or trained.data_slots is None or call.slots == [] else trained.data_slots
        if call.looks_like_training and not self.wants_prints:
            return
        is_fed = bool(tensors) and (not slots or (before is not None and _is_output_of(tensors, before)))
        if is_fed and before and not before.scored:  # by an encoder, say, whose samples these are
            call.inputs, call.rows = before.inputs, before.rows
        elif slots and alike.keys() >= set(slots) and len({alike[slot].device for slot in slots}) == 1:
            call.inputs = {slot: alike[slot] for slot in sorted(slots)}
            if sum(map(Tensor.numel, call.inputs.values())) > MOST_HELD_VALUES:
                call.prints(None)

    def forward_ended(self, module: nn.Module, output: object) -> None:
        call, self._latest = self._latest, None
        if call is None:
            return
        call.last_node = max(call.last_node, private.next_node_number() - 1)
        call.outputs = [weakref.ref(each) for _, each in nest.tensors(output) if is_plain(each)]
        trained = self._known_of(call)
        known = trained.objective if trained else None
        if call.looks_like_training and trained and trained.passes >= PASSES_READ:
            return
        self._heard(call, None, output)
        if known and known.needs_functions and (call.looks_like_training or known.makers):
            line = user_source()
            self._tries[line] += not call.looks_like_training
            if self._tries[line] <= _MOST_TRIES:
                self._returns.listen(functools.partial(self._heard_function, call, line))

    def loss_computed(self, loss: LossCall) -> None:
        if not (is_plain(loss.input) and is_plain(loss.target)):
            return
        call, node = self._call_of(loss.input), loss.result.grad_fn
        if call is None or (node is None and call.looks_like_training):
            return
        turn = call.scored[-1].term.turn + 1 if call.last_scored and call.last_scored() is loss.input else 0
        is_same = turn and call.scored[-1].term[:2] == (loss.name, user_source())
        term, number = Term(loss.name, user_source(), turn if is_same else 0), private.node_number(node) if node else -1
        if call is self._recent[-1]:
            call.last_node = max(call.last_node, number)
        targets = place = None
        follows_rows = bool(call.shape) and loss.target.numel() % call.size == 0
        if not follows_rows and loss.target.numel() >= _FEWEST_TARGETS:
            targets = samples.of_rows([loss.target[None]])
            place = None if call.looks_like_training else places.here(with_split=True)
        call.last_scored = weakref.ref(loss.input)
        self._score(call, Scored(term, tallies.of_call(loss), targets, number, place))

    def backward_began(self, roots: Sequence[Tensor | GradientEdge], fills_grad: bool) -> None:
        if not fills_grad:  # It may be part of an evaluation, or lead up to the loss.
            return
        self._returns.stop()
        starts = [node for root in roots if (node := root.grad_fn if isinstance(root, Tensor) else root.node)]
        reached = _reached(self._undecided, starts)
        gone = set(reached)
        self._undecided = [call for call in self._undecided if call not in gone]
        if not self._session.is_repeating:
            self.reached += reached
        for call in reached:
            call.prints(None)
            self.training_places.update([call.place] if call.place else [])
        if len(starts) == 1:
            self._learn(reached, starts[0])
        self._let_go(keep=0)

    def end_step(self) -> None:
        """An evaluation may forget both eval() and no_grad(). But so looks a batch that failed, or was skipped."""
        self._let_go(keep=int(self._latest is not None))
        undecided, self._undecided = self._undecided, [each for each in self._undecided if each is self._latest]
        for call in [each for each in undecided if each.scored and each is not self._latest]:
            if not call.looks_like_training:
                self.evaluating.add(call)
            elif sys.exception() is None and call.place not in self.training_places:
                call.scored = [each._replace(tally=each.tally.unless_nonfinite()) for each in call.scored]
                self.evaluating.add(call)

    def known(self, model: nn.Module | None, or_alike: bool) -> Trained | None:
        """A copy, such as an average of the weights, is scored as the model that was trained last."""
        if model is None:
            return None
        return self.models.get(model) or (next(reversed(list(self.models.values())), None) if or_alike else None)

    def _add(self, model: nn.Module | None, looks_like_training: bool) -> Call:
        self._let_go(keep=RECENT_CALLS - 1)
        reference = None if model is None else weakref.ref(model)
        call = Call(reference, private.next_node_number(), looks_like_training, self._loader)
        self._recent.append(call)
        if torch.is_grad_enabled():
            self._undecided.append(call)
        else:
            call.first_node = -1
        return call

    def _let_go(self, keep: int) -> None:
        while len(self._recent) > keep:
            call = self._recent.popleft()
            call.inputs = {}
            if call.first_node < 0 and call.scored:
                self.evaluating.add(call)

    def _call_of(self, predictions: Tensor) -> Call | None:
        """The one that returned them; or else the latest, unless they could as well be made of an earlier one's."""
        if self._latest:  # The model computes its own loss.
            return self._latest
        for call in reversed(self._recent):
            if _is_output_of({"": predictions}, call):
                return call
        if not self._recent or self._recent[-1].is_unheard:  # Inductor or TorchScript runs the model, unheard
            return self._add_unheard()
        *earlier, latest = self._recent
        shapes = {each.shape for each in _alive(latest)}
        rivals = [each for each in earlier if not each.scored and each.model != latest.model]
        is_unclear = any(each.shape in shapes for call in rivals for each in _alive(call))
        return None if is_unclear and not torch.is_grad_enabled() else latest

    def _add_unheard(self) -> Call:
        models = [self._session.layout.model_of(each) for each in self._session.models.values()]
        model = models[0] if len(models) == 1 else None
        start = self._undecided[-1].last_node + 1 if self._undecided else 0
        call = self._add(model, torch.is_grad_enabled() and (model is None or model.training))
        call.is_unheard, call.first_node = True, min(call.first_node, start)
        return call

    def _score(self, call: Call, scored: Scored) -> None:
        call.scored.append(scored)
        if call.place is None:
            call.place = places.here(with_split=not call.looks_like_training)
            call.weights = call.weights if call.looks_like_training else self.evaluating.weights()
            call.prints(None)

    def _known_of(self, call: Call) -> Trained | None:
        return self.known(call.model() if call.model else None, or_alike=not call.looks_like_training)

    def _heard(self, call: Call, code: CodeType | None, result: object) -> bool:
        """Whether it is an evaluation's loss."""
        trained = self._known_of(call)
        known = trained.objective if trained else None
        for slot, tensor in objective.numbers_in(result):
            if tensor.grad_fn is not None:
                call.returned.append(((code, slot), private.node_number(tensor.grad_fn), tensor.detach().clone()))
            if known and (code, slot) in known.makers and not call.looks_like_training:
                self._score(call, Scored(Term(RETURNED), tallies.of_returned(tensor, call.size, known.is_sum)))
                return True
        return False

    def _heard_function(self, call: Call, line: Source | None, code: CodeType, result: object) -> None:
        if self._heard(call, code, result):
            self._tries[line] = 0
            self._returns.stop()

    def _learn(self, reached: list[Call], root: Node) -> None:
        pairs = [(call, model) for call in reached if call.model and (model := call.model()) is not None]
        fresh = {model: call for call, model in reversed(pairs)}
        fresh = {model: call for model, call in fresh.items() if self.models.get(model, Trained()).passes < PASSES_READ}
        if not fresh:
            return
        self.training_places.add(places.here(with_split=False))
        losses = {each.node: (each.term, each.tally) for call in reached for each in call.scored}
        returned: dict[int, list[Maker]] = collections.defaultdict(list)
        for maker, number, _ in [each for call in reached for each in call.returned]:
            returned[number].append(maker)
        found = objective.read(root, losses, returned, lambda node: bool(_reached(reached, [node])))
        for model, call in fresh.items():
            trained = self.models.setdefault(model, Trained(data_slots=call.slots, shape=call.shape[1:]))
            trained.passes += 1
            trained.objective = found
        for call in reached:  # What training has made of a sum tells what an evaluation makes of it.
            for _, _, value in [each for each in call.returned if each[0] in found.makers][:1]:
                call.scored.append(Scored(Term(RETURNED), tallies.of_returned(value, call.size, found.is_sum)))


def _alive(call: Call) -> list[Tensor]:
    return [tensor for each in call.outputs if (tensor := each()) is not None]


def _is_output_of(tensors: dict[str, Tensor], call: Call) -> bool:
    """Whether the first is one, or a view of one."""
    address = next(iter(tensors.values())).data_ptr()
    return bool(address) and any(each.data_ptr() == address for each in _alive(call))


def _reached(calls: list[Call], starts: list[Node]) -> list[Call]:
    """Those that a pass from these nodes enters. The walk ends when all are found, which is mostly at its root."""
    found: set[int] = set()
    waiting, seen = list(starts), set()
    while waiting and len(found) < len(calls):
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        place = private.node_number(node)
        index = bisect.bisect_right(calls, place, key=operator.attrgetter("first_node")) - 1
        if index >= 0:
            waiting += [each for each, _ in node.next_functions]
            if place <= calls[index].last_node:
                found.add(index)
    return [calls[index] for index in sorted(found)]
