"""Add up a step's evaluations: one for each model and each data set. Each waits for its device once, as it ends."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from runner.torch_compat import private
from runner.user_code import Source
from runner.watching.metrics import Number
from runner.watching.scores import places
from runner.watching.scores.call import Call, Scored
from runner.watching.scores.choosing import Evaluation
from runner.watching.scores.objective import Objective
from runner.watching.scores.places import Place
from runner.watching.scores.samples import Seen
from runner.watching.scores.tallies import RETURNED, Tally, Term

MOST_EVALUATIONS = 16  # in one step; more are no data sets, but pieces that we cannot put together
FEWEST_TO_RECOGNISE = 8  # samples of a batch, for it to be one of training's if all of them have been seen
_WITNESS_VALUES = 16


class Witness(NamedTuple):
    """A few values of one weight, as training has left them."""

    weight: "weakref.ref[Tensor]"
    values: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "Witness":
        return cls(weakref.ref(weight), _first_values(weight).clone())


class _Key(NamedTuple):
    model: "weakref.ref[nn.Module]"
    place: Place
    loader: int
    version: int  # of the weights, which a script may load one after the other
    pick: int  # One output may be scored on several of its parts, as on a graph's masks.


@dataclasses.dataclass
class _Sums:
    is_swapped: Tensor | bool
    terms: dict[Term, Tally] = dataclasses.field(default_factory=dict)
    content: Tensor | int = 0  # the same for the same samples, in any order
    samples: int = 0
    seen: Tensor | int = 0
    has_seen_batch: Tensor | bool = False


class Evaluating:
    def __init__(self) -> None:
        self.seen = Seen()
        self.witness: Witness | None = None
        self._sums: dict[_Key, _Sums] = {}

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add(self, call: Call) -> None:
        if call.model is None or call.place is None:
            return
        picks = [each for each in call.scored if each.targets is not None and not each.term.turn]
        groups = [[each] for each in picks] if len(picks) > 1 and _are_alike(picks) else [call.scored]
        for pick, group in enumerate(groups):
            key = _Key(call.model, group[0].place or call.place, call.loader, call.weights[0], pick)
            if key not in self._sums and len(self._sums) > MOST_EVALUATIONS:
                return
            sums = self._sums.setdefault(key, _Sums(call.weights[1]))
            for term, tally, *_ in group:
                sums.terms[term] = sums.terms.get(term, Tally()) + tally
            prints = call.prints(group[0].targets)
            for part in prints:
                if part is not None:  # A tensor of one number on the CPU can be added to one on any device.
                    sums.content = sums.content + (part >> 24).sum()
            if (flags := self.seen.flags(prints)) is not None:
                sums.samples, sums.seen = sums.samples + len(flags), sums.seen + flags.sum()
                if len(flags) >= FEWEST_TO_RECOGNISE:
                    sums.has_seen_batch = flags.all() | sums.has_seen_batch

    def weights(self) -> tuple[int, Tensor | bool]:
        """A version of the trained model's weights, and whether they are others than training has left."""
        weight = self.witness.weight() if self.witness else None
        if weight is None or self.witness is None:
            return 0, False
        now, then = _first_values(weight), self.witness.values
        is_swapped = (now != then).any() if (now.shape, now.device) == (then.shape, then.device) else False
        return private.version_of(weight), is_swapped

    def take(
        self,
        training_lines: set[Source],
        about: Callable[[nn.Module | None], tuple[str, bool, Objective | None]],
        has_other_ranks: bool,
    ) -> list[Evaluation]:
        """`about` gives a model's name, whether it is the trained one, and what its loss is made of."""
        all_sums, self._sums = self._sums, {}
        if len(all_sums) > MOST_EVALUATIONS:
            return []
        chance, recurrence = self.seen.chance(), self.seen.recurrence()
        found: list[Evaluation] = []
        for key, sums in all_sums.items():
            name, is_trained, objective = about(key.model())
            figures, is_per_row = _figures(sums.terms, objective, has_other_ranks)
            if not figures:
                continue
            lines = key.place.lines
            others = {line for other in all_sums if other.place != key.place for line in other.place.lines}
            own = [line for line in lines if line not in training_lines]
            telling = [line for line in own if line not in others] or own
            where = places.written((telling or lines)[0]) if lines else "evaluation"
            named = [key.place.split, *map(places.split_named_in, telling)]
            found.append(
                Evaluation(
                    model=name,
                    is_trained=is_trained,
                    place=" ".join([*map(places.written, lines), key.place.split]),
                    where=f"{where}:{key.place.split}" if key.place.split else where,
                    split=next(filter(None, named), ""),
                    figures=figures,
                    is_per_row=is_per_row,
                    content=int(sums.content),
                    samples=sums.samples,
                    seen=max(int(sums.seen) - chance * sums.samples, 0) / (1 - chance),
                    has_seen_batch=bool(sums.has_seen_batch),
                    recurrence=recurrence - chance,
                    is_swapped=bool(sums.is_swapped),
                )
            )
        return found


def _are_alike(picks: list[Scored]) -> bool:
    """One loss on several parts; and not the several terms of one loss."""
    return len({each.term.name for each in picks}) == 1


def _figures(
    terms: dict[Term, Tally], objective: Objective | None, has_other_ranks: bool
) -> tuple[dict[str, list[float]], bool]:
    """Each metric's total and count. And whether a loss that training only sums is given for each sample."""
    found: dict[str, tuple[Number, Number]] = {}
    judged = [tally for tally in terms.values() if tally.has_accuracy]
    names = [term.name for term in terms]
    once = {term.name: tally for term, tally in terms.items() if names.count(term.name) == 1}
    # What the script makes of an unreduced loss is known only if training does the same.
    once = {name: each for name, each in once.items() if each.reduction != "none" or (objective and objective.name)}
    alike = [name for name in once if objective and name in objective.alike]
    chosen = RETURNED if RETURNED in once else alike[0] if len(alike) == 1 else None
    is_per_row = False
    if chosen and objective:
        tally, divisor = once[chosen], objective.divisor
        # The sums of several batches mean nothing until they are divided by the number of samples.
        is_per_row = divisor == "calls" and (has_other_ranks or float(tally.calls) > 1)
        found["loss"] = tally.total, getattr(tally, "rows" if is_per_row else divisor)
    else:
        found |= {name: (tally.total, tally.elements) for name, tally in once.items()}
    if len(judged) == 1:
        found["accuracy"] = judged[0].right, judged[0].judged
    numbers = {name: [float(total), float(count)] for name, (total, count) in found.items()}
    return {name: pair for name, pair in numbers.items() if pair[1]}, is_per_row


def _first_values(weight: Tensor) -> Tensor:
    return weight.detach()[(0,) * (weight.dim() - 1)][:_WITNESS_VALUES] if weight.dim() else weight.detach()
