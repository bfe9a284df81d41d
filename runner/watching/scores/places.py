"""Where in the script a loss is computed, and what the script calls the data there."""

import dis
import functools
import itertools
import linecache
import os
import re
from types import CodeType
from typing import NamedTuple

from runner.user_code import Source, user_frames, variables_of
from runner.values import as_list

TRAIN, VALIDATION, TEST = "train", "val", "test"
_SPLITS = {
    TRAIN: re.compile(r"train(ing)?(set|data|loader)?|trn"),
    VALIDATION: re.compile(r"(val|valid|validation|dev)(set|data|loader)?"),
    TEST: re.compile(r"test(ing)?(set|data|loader)?"),
}


class Place(NamedTuple):
    calls: tuple[tuple[CodeType, int, int], ...]  # outermost first: a function, its instruction, and its line
    split: str  # as in `for split in ("train", "val")`, where one line evaluates both

    @property
    def lines(self) -> list[Source]:
        return [Source(code.co_filename, line) for code, _, line in self.calls]


def here(with_split: bool) -> Place:
    frames = list(user_frames())
    split = ""
    for frame in frames if with_split else ():
        if not split and (names := _loop_variables(frame.f_code, frame.f_lasti)):
            values = map(variables_of(frame).get, names)
            words = [each.lower() for each in values if type(each) is str]
            split = next((name for word in words for name, form in _SPLITS.items() if form.fullmatch(word)), "")
    return Place(tuple((frame.f_code, frame.f_lasti, frame.f_lineno) for frame in reversed(frames)), split)


def split_named_in(line: Source) -> str:
    """As by `evaluate(model, train_loader)`. Empty if it names none, or several."""
    code = linecache.getline(line.file, line.line).partition("#")[0]
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+", code)]
    named = [name for name, form in _SPLITS.items() if any(map(form.fullmatch, words))]
    return named[0] if len(named) == 1 else ""


def written(line: Source) -> str:
    return f"{os.path.basename(line.file)}:{line.line}"


@functools.lru_cache(maxsize=1024)
def _loop_variables(code: CodeType, instruction: int) -> list[str]:
    """Of the `for` loops around an instruction."""
    instructions = list(dis.get_instructions(code))
    names: list[str] = []
    for number, each in enumerate(instructions):
        if each.opname == "FOR_ITER" and each.offset < instruction < each.argval:
            following = instructions[number + 1 :]
            assigning = itertools.takewhile(lambda it: it.opname.startswith(("STORE", "UNPACK", "EXT")), following)
            names += [name for it in assigning if it.opname.startswith("STORE") for name in as_list(it.argval)]
    return names
