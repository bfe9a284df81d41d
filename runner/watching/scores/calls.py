"""Follow each call of a model, and the losses on its output. Training has used it if a backward pass reaches it."""

import bisect
import collections
import dataclasses
import functools
import operator
import sys
import traceback
import weakref
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils.data import DataLoader

from runner.evidence.notebook import is_plain
from runner.hooks.events import LossCall, Observer
from runner.hooks.session import Session
from runner.torch_compat import nest, private
from runner.torch_compat.private import Node
from runner.user_code import user_source
from runner.watching.scores import objective, places, samples, tallies
from runner.watching.scores.call import Call, Scored
from runner.watching.scores.evaluating import Evaluating
from runner.watching.scores.loaders import Loaders, Pass
from runner.watching.scores.objective import Maker, Objective, Returns
from runner.watching.scores.places import Place
from runner.watching.scores.tallies import RETURNED, Term

RECENT_CALLS = 3  # among which a loss looks for the one whose output it scores
PASSES_READ = 3  # a model's first, which show what its loss is made of
MOST_HELD_VALUES = 2**16  # Smaller inputs are kept until a loss asks for their fingerprints, which few calls need.
_MOST_TRIES = 3  # calls from one line after which no loss function has returned, as when an agent acts


@dataclasses.dataclass
class Trained:
    """What we know of a model from the calls that trained it."""

    passes: int = 0
    objective: Objective | None = None
    losses: set[frozenset[str]] = dataclasses.field(default_factory=set)  # of PyTorch's, that a pass has had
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
        self._loaders = Loaders()
        self._pass: Pass | None = None
        self._trains_heard = False
        self._last_loss: tuple[Call, weakref.ref[Tensor]] | None = None  # since the latest call began
        self._wrapped: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
        self._returns = Returns(session.boundary)
        self._tries: collections.Counter[object] = collections.Counter()
        session.patches.callback(self._returns.stop)

    def loader_starting(self, loader: DataLoader[Any]) -> None:
        self._pass = self._loaders.begin(loader)

    def forward_began(self, module: nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        self._returns.stop()
        self._last_loss = None
        before = self._recent[-1] if self._recent else None
        model = self._session.layout.model_of(module)
        if model not in self.models and not (torch.is_grad_enabled() and module.training):
            model = self._trained_within(model)
        call = self._latest = self._add(model, module.training)
        call.is_compiled = not (args or kwargs)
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
        if not self._is_known_training(call):
            self._heard(call, None, output)
        self._listen(self._served_by(call))

    def loss_computed(self, loss: LossCall) -> None:
        if not (is_plain(loss.input) and is_plain(loss.target)):
            return
        if self._latest and self._latest.is_compiled:
            self._latest = None
        call, node = self._call_of(loss.input), loss.result.grad_fn
        if call is None or (node is None and call.looks_like_training):
            return
        if node is not None and call.first_node < 0:  # Something else is fitted to its output, such as a temperature.
            return
        term, number = Term(loss.name, user_source()), private.node_number(node) if node else -1
        if call is self._recent[-1]:
            call.last_node = max(call.last_node, number)
        targets = place = None
        follows_rows = bool(call.shape) and loss.target.numel() % call.size == 0
        if not follows_rows and loss.target.numel() >= samples.FEWEST_TARGETS:
            targets = samples.of_rows([loss.target[None]])
            place = None if call.looks_like_training else places.here(with_split=True)
        is_again = targets is None or (call.last_scored and call.last_scored() is loss.input)
        if is_again and call.scored and (last := call.scored[-1].term)[:2] == term[:2]:
            term = last._replace(turn=last.turn + 1)
        call.last_scored, self._last_loss = weakref.ref(loss.input), (call, weakref.ref(loss.result))
        tally = tallies.of_call(loss)
        if self.evaluating.wants_labels and not call.scored and loss.target.dim() and loss.target.numel():
            call.labels = samples.of_labels(loss.target, are_classes=tally.has_accuracy)
        if tally.reduction == "none" and (call.looks_like_training or loss.target.numel() != call.size):
            # The script may go on to mask some positions out, or to weigh its actions by their rewards.
            trained = self._known_of(call)
            tally.has_accuracy &= bool(trained and trained.objective and trained.objective.name)
        self._score(call, Scored(term, tally, targets, number, place))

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
            self._trains_heard = not call.is_unheard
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

    def _trained_within(self, model: nn.Module) -> nn.Module:
        """A wrapper that adds no weights, as to normalise the inputs, counts as the model that it holds."""
        if model not in self._wrapped:
            weights = set(map(id, model.parameters()))
            inner = (each for each in model.modules() if each in self.models)
            same = (each for each in inner if set(map(id, each.parameters())) == weights)
            self._wrapped[model] = weakref.ref(next(same, model))
        found = self._wrapped[model]()
        return model if found is None else found

    def _add(self, model: nn.Module | None, is_in_training_mode: bool) -> Call:
        self._let_go(keep=RECENT_CALLS - 1)
        reference = None if model is None else weakref.ref(model)
        looks_like_training = is_in_training_mode and torch.is_grad_enabled()
        is_first = self._pass is not None and self._pass.count_call(model, looks_like_training)
        call = Call(
            reference, private.next_node_number(), looks_like_training, is_in_training_mode, self._pass, is_first
        )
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
            return self._add_unheard() if torch.is_grad_enabled() or not self._trains_heard else None
        *earlier, latest = self._recent
        shapes = {each.shape for each in _alive(latest)}
        rivals = [each for each in earlier if not each.scored and each.model != latest.model]
        is_unclear = any(each.shape in shapes for call in rivals for each in _alive(call))
        return None if is_unclear and not torch.is_grad_enabled() else latest

    def _add_unheard(self) -> Call:
        models = [self._session.layout.model_of(each) for each in self._session.models.values()]
        model = models[0] if len(models) == 1 else None
        start = self._undecided[-1].last_node + 1 if self._undecided else 0
        call = self._add(model, model is None or model.training)
        call.is_unheard, call.first_node = True, min(call.first_node, start)
        return call

    def _score(self, call: Call, scored: Scored) -> None:
        call.scored.append(scored)
        if call.place is not None:
            return
        if call.looks_like_training:
            call.place = places.here(with_split=False)
        else:
            call.place, call.outer_loops = places.here_in_loops()
            call.weights, call.trained_weights = self.evaluating.witness.now(), self.evaluating.witness.as_trained
        if call.latest_pass and call.first_node < 0:
            call.latest_pass.is_scored = True
        call.prints(None)

    def _is_known_training(self, call: Call) -> bool:
        trained = self._known_of(call)
        return call.looks_like_training and trained is not None and trained.passes >= PASSES_READ

    def _served_by(self, call: Call) -> Call:
        """A teacher or a reference model may run between the call that is scored and its loss. Or else this one."""
        before = self._recent[-2] if len(self._recent) > 1 else None
        if before is None or call.looks_like_training:
            return call
        if before.looks_like_training:
            return before if call.first_node < 0 else call
        is_trained = call.model is not None and call.model() in self.models
        is_open = not before.has_returned and before.model != call.model
        return before if is_open and not is_trained and self._is_in_maker(before, sys._getframe()) else call

    def _listen(self, call: Call) -> None:
        trained = self._known_of(call)
        known = trained.objective if trained else None
        if known is None or not known.needs_functions or self._is_known_training(call):
            return
        if call.looks_like_training or known.makers:
            origin = user_source(), call.model
            self._tries[origin] += not call.looks_like_training
            if self._tries[origin] <= _MOST_TRIES:
                self._returns.listen(functools.partial(self._heard_function, call, origin))

    def _is_in_maker(self, call: Call, frame: FrameType | None) -> bool:
        """One of the functions that make this model's loss is running in that frame, or has led to it."""
        trained = self._known_of(call)
        makers = {code for code, _ in trained.objective.makers} if trained and trained.objective else set()
        return frame is not None and any(each.f_code in makers for each, _ in traceback.walk_stack(frame))

    def _known_of(self, call: Call) -> Trained | None:
        return self.known(call.model() if call.model else None, or_alike=not call.looks_like_training)

    def _heard(self, call: Call, code: CodeType | None, result: object) -> bool:
        """Whether there is no more to hear of this call. One of PyTorch's losses that is handed on is heard already."""
        trained = self._known_of(call)
        known = trained.objective if trained else None
        for slot, tensor in objective.numbers_in(result):
            if tensor.grad_fn is not None:
                call.returned.append(((code, slot), private.node_number(tensor.grad_fn), tensor.detach().clone()))
            if known and (code, slot) in known.makers and not call.looks_like_training:
                is_handed_on = code and known.name and self._last_loss and self._last_loss[1]() is tensor
                if is_handed_on or (tensor.grad_fn is not None and call.first_node < 0):
                    return True
                self._score(call, Scored(Term(RETURNED), tallies.of_returned(tensor, call.batch_length, known.is_sum)))
                return True
        return False

    def _heard_function(self, call: Call, origin: object, frame: FrameType, result: object) -> None:
        if not objective.numbers_in(result):
            return
        if not call.looks_like_training:
            if self._is_in_maker(call, frame.f_back):  # The outermost has the last word.
                return
            call = self._last_loss[0] if self._last_loss else call  # It may have called the model several times.
        if self._heard(call, frame.f_code, result):
            call.has_returned, self._tries[origin] = True, 0
            self._returns.stop()

    def _learn(self, reached: list[Call], root: Node) -> None:
        pairs = [(call, model) for call in reached if call.model and (model := call.model()) is not None]
        fresh = {model: call for call, model in reversed(pairs)}
        names = frozenset(each.term.name for call in reached for each in call.scored if each.node >= 0)
        for model, call in fresh.items():
            if (
                call.looks_like_training and (trained := self.models.get(model)) and names not in trained.losses
            ):  # A new stage has begun.
                trained.losses.add(names)
                trained.passes = 0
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
            trained = self.models.setdefault(
                model, Trained(losses={names}, data_slots=call.slots, shape=call.shape[1:])
            )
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
