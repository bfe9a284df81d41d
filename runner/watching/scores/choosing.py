"""Which evaluation is the trained model's on held-out data. That one gives `loss` and `accuracy`.

Every other is kept under a name that says where it ran, such as `accuracy@train.py:31`. This works on plain numbers,
so that the evaluations of several ranks can be added up first.
"""

import collections
import dataclasses
import itertools
import math

from runner.watching.scores.places import TEST, TRAIN, VALIDATION

MOST_SETS = 32  # that get a name of their own
MOST_REMEMBERED = 10_000  # results on one set, in case the script goes back to earlier weights
RECURRING = 0.5  # If this share of training's samples come again, a set of them could not have gone unrecognised.
# Held-out data have duplicates of training samples too. Their share may be this large, if we know it for held-out:
MOST_SEEN, MOST_SEEN_IF_UNSURE = 0.5, 0.05
SMALLEST_TEST_SET = 0.25  # of the validation set. A smaller one is a few samples that the script looks at.
FEWEST_SAMPLES = 8  # Fewer, with no loader and no name, are a look at some samples and no data set.
_BY_CHANCE = 2  # samples that may be taken for seen in any set


@dataclasses.dataclass
class Evaluation:
    """One model on one data set, in one step."""

    model: str
    is_trained: bool  # the model
    place: str  # all the calls that led to it
    where: str  # the line that tells it from the others
    split: str  # what the script calls the data, or ''
    figures: dict[str, list[float]]  # each metric's total and count
    is_per_row: bool  # a loss that training only sums is given for each sample
    updates: int  # that training had made
    data_set: int  # the number of what its loader draws from; 0 without a loader
    is_trainings_set: bool  # Training has drawn from that too.
    size: int  # the rows that were scored
    content: int  # the same for the same samples; 0 if they are not known
    samples: int  # that could be compared with training's
    seen: float  # of those
    has_seen_batch: bool  # a whole batch was training's
    looks_new: bool  # though training's samples may not have come twice
    recurrence: float  # see Seen.recurrence
    knows_all_samples: bool  # that training has seen
    is_in_training_mode: bool
    is_swapped: bool  # the weights were not those that training had left, as with an average of them
    weights: int  # their mark
    kept_weights: int  # of those that the model has at the end of the step

    @property
    def metrics(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.figures.items()}

    @property
    def share_seen(self) -> float:
        return self.seen / self.samples if self.samples else 0.0


def over_ranks(ranks: list[list[Evaluation]]) -> list[Evaluation]:
    """Those of one step. Ranks that run the same lines evaluate parts of the same data."""
    joined: dict[tuple[str, str, int], Evaluation] = {}
    for own in ranks:
        for key, each in zip(_keys(own), own):
            if (earlier := joined.setdefault(key, each)) is each:
                continue
            for name, pair in each.figures.items():
                earlier.figures[name] = [a + b for a, b in zip(earlier.figures.get(name, [0, 0]), pair)]
            earlier.content, earlier.samples = earlier.content + each.content, earlier.samples + each.samples
            earlier.size, earlier.seen = earlier.size + each.size, earlier.seen + each.seen
            earlier.has_seen_batch |= each.has_seen_batch
    return list(joined.values())


@dataclasses.dataclass(eq=False)
class _Set:
    """One model on one data set, through the run."""

    name: str
    latest: Evaluation
    times: int = 0
    by_weights: dict[int, dict[str, float]] = dataclasses.field(default_factory=dict)  # its metrics
    is_in_pieces: bool = False  # Steps without training cut it up, as those of an attack do.


class Chooser:
    def __init__(self) -> None:
        self._sets: dict[object, _Set] = {}  # by place, and by content
        self._named: dict[str, _Set] = {}  # those whose figures go by their own name
        self._followed: _Set | None = None  # It gives the curve: a validation set, if there is one.
        self._last: _Set | None = None  # It gives the final figures: a test set, if there is one.

    def begin_again(self) -> None:
        """Another model is trained from here on."""
        self._followed = self._last = None

    def add(self, evaluations: list[Evaluation]) -> dict[str, float]:
        """Those of one step. Returns its metrics."""
        sets = self._sets_of(evaluations)
        own = [each for each in sets if each.latest.is_trained]
        held_out, sure = _held_out(own)
        if self._followed in own and self._followed not in held_out:
            self._followed = self._last = None
        if self._last in own and self._last not in held_out:
            self._last = self._followed
        ranked = sorted(sure, key=lambda each: (each.latest.split != VALIDATION, _distance(each.latest)))
        choices = held_out if len(held_out) == 1 else ranked
        if choices and self._followed not in held_out and _gives_way(self._followed, choices[0]):
            self._followed = choices[0]
        if self._followed and (test := _test_set(sure, self._followed)):
            self._last = test
        elif self._followed in sets:
            self._last = self._followed
        metrics: dict[str, float] = {}
        for each in sets:
            if each is self._followed:
                metrics |= each.latest.metrics
                self._named.pop(each.name, None)
            elif self._followed and self._followed in sets and _is_repeat(each.latest, self._followed.latest):
                continue
            elif each.name in self._named or len(self._named) < MOST_SETS:
                metrics |= _suffixed(self._named.setdefault(each.name, each))
        return metrics

    def final(self) -> tuple[dict[str, float], bool]:
        """For run.json; and whether its `loss` is for each sample, where training's is a sum."""
        last = self._last or self._followed
        kept = last.latest.kept_weights if last else 0  # A script may end by loading its best checkpoint.
        metrics = dict(last.by_weights.get(kept, last.latest.metrics)) if last else {}
        if self._followed and last and self._followed is not last:
            validation = self._followed.by_weights.get(
                kept, {} if last.latest.is_swapped else self._followed.latest.metrics
            )
            metrics |= {f"val_{name}": value for name, value in validation.items()}
        for each in self._named.values():
            metrics |= {} if each is last else _suffixed(each)
        return metrics, last is not None and last.latest.is_per_row

    def _sets_of(self, evaluations: list[Evaluation]) -> list[_Set]:
        """A script may evaluate the same samples from several lines, or draw other samples at one line."""
        found: list[_Set] = []
        for by_place, each in zip(_keys(evaluations), evaluations):
            by_content = (each.model, each.content, each.is_swapped)
            known = [self._sets.get(by_place), self._sets.get(by_content) if each.content else None]
            if known[0] and (known[0].latest.content, known[0].latest.is_swapped) != (each.content, each.is_swapped):
                known.reverse()
            own = next((it for it in known if it and it not in found), None) or _Set(self._new_name(each), each)
            if not own.times:
                self._sets.setdefault(by_content, own)
            self._sets[by_place] = own
            before = own.latest
            own.is_in_pieces = own.times > 0 and before.updates == each.updates and before.content != each.content
            own.latest, own.times = each, own.times + 1
            if len(own.by_weights) < MOST_REMEMBERED or each.weights in own.by_weights:
                own.by_weights[each.weights] = each.metrics
            found.append(own)
        return found

    def _new_name(self, evaluation: Evaluation) -> str:
        wanted = evaluation.where if evaluation.is_trained else f"{evaluation.model}:{evaluation.where}"
        taken = {each.name for each in (*self._sets.values(), *self._named.values())}
        numbered = (f"{wanted}#{number}" for number in itertools.count(2))
        return next(name for name in itertools.chain([wanted], numbered) if name not in taken)


def _keys(evaluations: list[Evaluation]) -> list[tuple[str, str, int]]:
    """Each one's model and place, and its turn there."""
    turns: dict[tuple[str, str], itertools.count[int]] = collections.defaultdict(itertools.count)
    return [(each.model, each.place, next(turns[each.model, each.place])) for each in evaluations]


def _gives_way(followed: _Set | None, other: _Set) -> bool:
    """A set that was evaluated once, earlier in training, may have been a mere check."""
    return followed is None or (followed.times < 2 and followed.latest.updates < other.latest.updates)


def _test_set(sure: list[_Set], followed: _Set) -> _Set | None:
    """Scripts also end by studying their model: on a few samples, on noisy ones, on each class."""
    first = followed.latest
    others = [each for each in sure if each is not followed and each.latest.split != VALIDATION]
    others = [each for each in others if each.latest.size >= SMALLEST_TEST_SET * first.size]
    others = [each for each in others if not first.data_set or each.latest.data_set != first.data_set]
    others = [each for each in others if not first.content or each.latest.content != first.content]
    if first.split == TEST or not others:
        return None
    if named := [each for each in others if each.latest.split == TEST]:
        return named[0]
    return others[0] if len(others) == 1 and (first.split == VALIDATION or others[0].latest.data_set) else None


def _held_out(sets: list[_Set]) -> tuple[list[_Set], list[_Set]]:
    """Those with a loader of their own, or new samples and labels. And among them, those that are known to be."""
    least = min((each.latest.share_seen for each in sets if each.latest.samples), default=0.0)
    # Where one set is seen far more than another, training's samples can be recognised.
    recognised = [each for each in sets if _is_seen(each.latest, min(2 * least + MOST_SEEN_IF_UNSURE, MOST_SEEN))]
    held_out, sure = [], []
    for each in [each for each in sets if each not in recognised and not each.is_in_pieces]:
        latest = each.latest
        is_a_set = latest.size >= FEWEST_SAMPLES or bool(latest.data_set)
        can_compare = is_a_set and bool(latest.samples) and latest.knows_all_samples
        is_proved = can_compare and (latest.recurrence > RECURRING or bool(recognised))
        is_named = latest.split in (VALIDATION, TEST)
        is_called_training = latest.split == TRAIN and not (is_proved and len(sets) - len(recognised) == 1)
        is_loaded_by_training = latest.is_trainings_set and not (is_named and is_proved)
        if is_called_training or is_loaded_by_training or _has_rival(each, sets):
            continue
        looks_new = is_a_set and latest.looks_new
        if is_proved or is_named or ((latest.data_set or looks_new) and not _is_seen(latest, MOST_SEEN_IF_UNSURE)):
            held_out.append(each)
            sure += [each] if is_proved or is_named else []
    held_out = [each for each in held_out if not _has_sibling(each, held_out)]
    return held_out, [each for each in sure if each in held_out]


def _has_sibling(own: _Set, sets: list[_Set]) -> bool:
    """One loop goes over several sets that nothing tells apart. They may as well be the pieces of one."""
    first = own.latest
    alike = [each.latest for each in sets if each is not own and each.latest.split == first.split]
    return any((each.model, each.place) == (first.model, first.place) and not _is_repeat(each, first) for each in alike)


def _is_seen(evaluation: Evaluation, share: float) -> bool:
    allowed = min(share * evaluation.samples + _BY_CHANCE, MOST_SEEN * evaluation.samples)
    return evaluation.has_seen_batch or evaluation.seen > allowed


def _has_rival(own: _Set, sets: list[_Set]) -> bool:
    """The same samples gave other figures in this step. Then the weights that the model keeps count."""
    first = own.latest
    twins = [each.latest for each in sets if each is not own and first.content and each.latest.content == first.content]
    differing = [each for each in twins if not _are_close(first.metrics, each.metrics)]
    return any(_distance(each) <= _distance(first) for each in differing)


def _distance(evaluation: Evaluation) -> tuple[bool, bool, bool]:
    """From the model as the script would use it."""
    return evaluation.is_in_training_mode, evaluation.weights != evaluation.kept_weights, evaluation.is_swapped


def _is_repeat(first: Evaluation, second: Evaluation) -> bool:
    return (first.model, first.content) == (second.model, second.content) and _are_close(first.metrics, second.metrics)


def _are_close(first: dict[str, float], second: dict[str, float]) -> bool:
    return all(math.isclose(first[name], second[name], rel_tol=1e-4) for name in first.keys() & second.keys())


def _suffixed(own: _Set) -> dict[str, float]:
    return {f"{name}@{own.name}": value for name, value in own.latest.metrics.items()}
