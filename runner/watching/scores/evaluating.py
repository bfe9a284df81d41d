"""Add up a step's evaluations: one for each model and each data set. Each waits for its device once, as it ends."""

import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from runner.user_code import Source
from runner.watching.metrics import Number
from runner.watching.scores import places
from runner.watching.scores.call import Call, Scored
from runner.watching.scores.choosing import MOST_SEEN, RECURRING, Evaluation
from runner.watching.scores.loaders import Pass, TrainingData
from runner.watching.scores.objective import Objective
from runner.watching.scores.places import Place
from runner.watching.scores.samples import Prints, Seen
from runner.watching.scores.tallies import RETURNED, Tally, Term
from runner.watching.scores.witness import Weights, Witness

MOST_PLACES = 16  # that evaluate in one step
MOST_AT_ONE_PLACE = 8  # More are no data sets, but pieces that we cannot put together.
FEWEST_TO_RECOGNISE = 8  # samples of a batch, for it to be one of training's if all of them have been seen


class _Key(NamedTuple):
    model: "weakref.ref[nn.Module]"
    place: Place
    pick: int  # One output may be scored on several of its parts, as on a graph's masks.


@dataclasses.dataclass
class _Sums:
    """Of one model on one data set."""

    latest_pass: Pass | None
    is_fed: bool  # by that pass
    outer_loops: list[object]
    weights: Weights
    trained_weights: Weights
    is_in_training_mode: bool
    terms: dict[Term, Tally] = dataclasses.field(default_factory=dict)
    content: Tensor | int = 0  # the same for the same samples, in any order
    size: int = 0
    samples: int = 0
    seen: Tensor | int = 0
    has_seen_batch: Tensor | bool = False
    labels: int = 0
    seen_labels: Tensor | int = 0

    def goes_on_with(self, call: Call) -> bool:
        """Another loader, other weights, or the next round of an outer loop begin another evaluation."""
        own, other = self.latest_pass, call.latest_pass
        if (own and own.loader) != (other and other.loader) or call.weights.version != self.weights.version:
            return False
        return (self.is_fed and own is other) or call.outer_loops == self.outer_loops


class Evaluating:
    def __init__(self) -> None:
        self._sums: dict[_Key, list[_Sums]] = {}
        self._marks: set[int] = set()  # of the weights that training had left at each evaluation
        self.updates = 0  # that training has made
        self.begin_again()

    def __bool__(self) -> bool:
        return bool(self._sums)

    def begin_again(self) -> None:
        """Another model is trained from here on."""
        self.seen, self.training_data, self.witness = Seen(), TrainingData(), Witness()
        self.seen_labels, self._samples_recur = Seen(), False

    @property
    def wants_labels(self) -> bool:
        """They are compared only as long as the samples cannot tell."""
        return not (self._samples_recur or self.seen_labels.is_full)

    def add(self, call: Call) -> None:
        if call.model is None or call.place is None:
            return
        picks = [each for each in call.scored if each.targets is not None and not each.term.turn]
        groups = [[each] for each in picks] if len(picks) > 1 and _are_alike(picks) else [call.scored]
        for pick, group in enumerate(groups):
            sums = self._sums_for(call, _Key(call.model, group[0].place or call.place, pick))
            if sums is None:
                continue
            for term, tally, *_ in group:
                sums.terms[term] = sums.terms.get(term, Tally()) + tally
            sums.size += int(group[0].tally.rows)
            prints = call.prints(group[0].targets)
            for part in prints:
                if part is not None:  # A tensor of one number on the CPU can be added to one on any device.
                    sums.content = sums.content + (part >> 24).sum()
            if (flags := self.seen.flags(prints)) is not None:
                sums.samples, sums.seen = sums.samples + len(flags), sums.seen + flags.sum()
                if len(flags) >= FEWEST_TO_RECOGNISE:
                    sums.has_seen_batch = flags.all() | sums.has_seen_batch
            if (flags := self.seen_labels.flags(Prints(call.labels))) is not None:
                sums.labels, sums.seen_labels = sums.labels + len(flags), sums.seen_labels + flags.sum()

    def take(
        self,
        training_lines: set[Source],
        about: Callable[[nn.Module | None], tuple[str, bool, Objective | None]],
        has_other_ranks: bool,
    ) -> list[Evaluation]:
        """`about` gives a model's name, whether it is the trained one, and what its loss is made of."""
        all_sums, self._sums = self._sums, {}
        if len(all_sums) > MOST_PLACES:
            return []
        chance, recurrence, weights = self.seen.chance(), self.seen.recurrence(), self.witness.now().mark()
        self._marks.add(self.witness.as_trained.mark())
        self._samples_recur = recurrence - chance > RECURRING
        found: list[Evaluation] = []
        for key, sums in [
            (key, each) for key, own in all_sums.items() if len(own) <= MOST_AT_ONE_PLACE for each in own
        ]:
            name, is_trained, objective = about(key.model())
            mark = sums.weights.mark()
            # A checkpoint that is loaded into a new model is still the trained model.
            is_copy = not is_trained and mark in self._marks and self.witness.has_same_shapes(key.model())
            figures, is_per_row = _figures(sums.terms, objective, has_other_ranks)
            if not figures:
                continue
            lines = key.place.lines
            others = {line for other in all_sums if other.place != key.place for line in other.place.lines}
            own = [line for line in lines if line not in training_lines]
            telling = [line for line in own if line not in others] or own
            where = places.written((telling or lines)[0]) if lines else "evaluation"
            feed = sums.latest_pass if sums.is_fed else None
            feed = None if feed and self.training_data.is_epoch(feed) else feed
            named = [key.place.split, feed.split if feed else "", *map(places.split_named_in, telling)]
            if int(sums.seen) and self.seen.has_few_kinds():  # Then held-out samples look like training's too.
                sums.samples, sums.seen, sums.has_seen_batch = 0, 0, False
            found.append(
                Evaluation(
                    model=name,
                    is_trained=is_trained or is_copy,
                    place=key.place.text,
                    where=f"{where}:{key.place.split}" if key.place.split else where,
                    split=next(filter(None, named), ""),
                    figures=figures,
                    is_per_row=is_per_row,
                    updates=self.updates,
                    data_set=feed.drawn if feed else 0,
                    is_trainings_set=bool(feed and self.training_data.holds(feed)),
                    content=int(sums.content),
                    size=sums.size,
                    samples=sums.samples,
                    seen=max(int(sums.seen) - chance * sums.samples, 0) / (1 - chance),
                    has_seen_batch=bool(sums.has_seen_batch),
                    looks_new=self._looks_new(sums),
                    recurrence=recurrence - chance,
                    knows_all_samples=not self.seen.is_full,
                    is_in_training_mode=sums.is_in_training_mode,
                    is_swapped=is_copy or mark != sums.trained_weights.mark(),
                    weights=mark,
                    kept_weights=mark if is_copy else weights,
                )
            )
        return found

    def _looks_new(self, sums: _Sums) -> bool:
        """Where no sample has come twice, training may draw fresh ones, or change them as it goes."""
        if self.seen.has_come_round or self.seen_labels.is_full:
            return False
        if int(sums.seen_labels) > MOST_SEEN * sums.labels:
            return bool(sums.samples) and self.seen_labels.has_few_kinds()
        return bool(sums.samples or sums.labels)

    def _sums_for(self, call: Call, key: _Key) -> _Sums | None:
        """None past a limit, which `take` sees too."""
        if key not in self._sums and len(self._sums) > MOST_PLACES:
            return None
        own = self._sums.setdefault(key, [])
        if len(own) > MOST_AT_ONE_PLACE:
            return None
        if not own or not own[-1].goes_on_with(call):
            origin = call.latest_pass, call.is_first_in_pass, call.outer_loops
            own.append(_Sums(*origin, call.weights, call.trained_weights, call.is_in_training_mode))
        return own[-1]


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
    if objective and objective.name in names and objective.name not in once and not any(term.turn for term in terms):
        once[objective.name] = list(terms.values())[names.index(objective.name)]  # and again later, as in other units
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
    if math.isnan(numbers.get("accuracy", [0])[0]):
        del numbers["accuracy"]
    return {name: pair for name, pair in numbers.items() if pair[1]}, is_per_row
