"""Find the secrets inside a piece of text: an argument, a message, or a line of code."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from runner.masking.names import holds_secret, is_ordinary

# Whatever they are called. Each pattern's group is the secret.
_SHAPES = {
    "url_password": r"://[^\s/:@]*+:(?!\d+/)([^\s/'\"]+|[^\s@'\"]{1,200})@",
    "url_token": r"https?://([\w-]{16,}+)@",
    "url_key": r"[?&](?i:key|sig|(?:x-amz-|x-goog-)?signature)=([^\s&#'\"{]+)",
    "webhook": r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)",
    "authorization": r"(?i:authorization\W{1,6}(?:basic|bearer|token) +)([\w.~+/=-]+)",
    "bearer": r"\bBearer +(?![a-z]+\b)([\w.~+/=-]{8,})",
    "private_key": r"(?s:(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)))",
    "token": r"(?<![A-Za-z0-9_-])("
    r"(?:hf|gh[opsur]|gsk|r8)_(?=[a-z]*[A-Z0-9]|[a-z]{24})[A-Za-z0-9]{12,}+(?!_)"
    r"|(?:sk-|[sr]k_live_|glpat-|xox[abprs]-|github_pat_|wandb_v1_)(?=[a-z_-]*[A-Z0-9]|[\w-]{32})[\w-]{12,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]+)",
    "login": r"\b(?:login\(|(?:auth ?= ?|Auth)\([^,()]{1,80}, ?)[\"']([^\"']+)[\"']\)",
}
_PATTERNS = {name: re.compile(pattern) for name, pattern in _SHAPES.items()}
_NAME = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]++)(?:
        (?:\\?["'])?\]?(?::\ ?[\w\[\]| ]{1,30}?\ )?\ *[=!]?=\ *  # a=, ["a"] =, a: str =
        | ["'],[^"']{0,60}?default\ ?=\ ?                                    # add_argument("--a", default=
        | \\?["']:\ * | :(?!\ )
        | (?P<loose>:\ + | ["'],\ * | \ +)                                   # which prose and lists have too
    )""",
    re.VERBOSE,
)
_QUOTED = re.compile(r"""(?:[br]|f(?![^{]{1,200}\{))?(\\?(?:\"\"\"|'''|["']))(?P<value>(?:\\.|[^\\])*?)(?:\1|$)""")
_BARE = re.compile(r"""(?!\$\{)(?P<value>[^\s,;&{}\[\]()"']+)""")
_LIST = re.compile(r"\[[^\[\]]*\]")
_ITEM = re.compile(r"""[^\s,\[\]"']+""")
_WHOLE = re.compile(r"""[-+~]*(?P<name>[\w.@/-]+)=(["']?)(?P<value>(?![\[{]).+?)\2""", re.DOTALL)
_SCHEMES = ("basic", "bearer", "token")


class Found(NamedTuple):
    start: int
    end: int
    name: str


def in_code(text: str) -> Iterator[Found]:
    """Only a string literal is a value here, so `login(token=args.token)` holds none."""
    yield from _by_shape(text)
    yield from _by_name(text, (_QUOTED,))


def in_message(text: str) -> Iterator[Found]:
    yield from _by_shape(text)
    yield from _by_name(text, (_QUOTED, _BARE))


@functools.lru_cache(maxsize=4096)  # A sweep's record repeats the config for each job.
def in_argument(text: str) -> tuple[Found, ...]:
    """In `--password=a b,c`, all that follows the sign is the value."""
    if (whole := _WHOLE.fullmatch(text)) and holds_secret(whole["name"], whole["value"]):
        return (Found(*whole.span("value"), whole["name"]),)
    return tuple(in_message(text))


def _by_shape(text: str) -> Iterator[Found]:
    for name, pattern in _PATTERNS.items():
        for match in pattern.finditer(text):
            if not match[1].startswith(("{", "${")):  # to be filled in
                yield Found(*match.span(1), name)


def _by_name(text: str, forms: tuple[re.Pattern[str], ...]) -> Iterator[Found]:
    done = 0
    for match in _NAME.finditer(text):
        name, loose = match["name"], match["loose"]
        is_no_name = match.start() < done or (loose and loose.isspace() and not name.startswith("--"))
        if is_no_name or not holds_secret(name, "Any-Value"):
            continue
        listed = _LIST.match(text, match.end())
        if listed and _BARE in forms and holds_secret(name, listed[0]):
            spans = [item.span() for item in _ITEM.finditer(text, *listed.span())]
        else:
            spans = [found.span("value") for form in forms if (found := form.match(text, match.end()))][:1]
        for start, end in spans:
            value = text[start:end]
            is_prose = loose and (is_ordinary(value.rstrip(".")) or value.startswith("-"))
            if not is_prose and value.partition(" ")[0].lower() not in _SCHEMES and holds_secret(name, value):
                done = end
                yield Found(start, end, name)
