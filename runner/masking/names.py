"""Tell a secret by its name: `--hf-token X` holds one, and `--max_tokens 512` or `pad_token=<pad>` does not."""

import functools
import os
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(r"(password|passwd|passphrase|passcode|secret|credential)s?$|^(creds|authorization)$")
_AT_THE_END = {"auth", "bearer", "cookie", "jwt", "passw", "psw", "pw", "pwd"}
# These also have everyday meanings, so the words around them decide.
_AMBIGUOUS = re.compile(r"([a-z]*?)(token|key|pass|pat)(s?)")
_OF_A_SERVICE = re.compile(
    "access|account|admin|anthropic|api|app|auth|aws|azure|bearer|bot|clearml|client|comet|consumer|database|db|"
    "(de|en)crypt(ion)?|deploy|ftp|gcp|gemini|gh|github|gitlab|google|hf|hmac|hub|huggingface|kaggle|licen[cs]e|login|"
    "mail|master|mlflow|mysql|neptune|oauth|openai|pg|priv(ate)?|proxy|redis|refresh|secret|service|session|signing|slack|"
    "smtp|ssh|storage|subscription|user|wandb"
)
_OF_DATA = re.compile(
    "audio|blank|bos|by|cache|class|cls|column|cond|data|delimiter|dict|end|eo[dst]|feature|first|foreign|group|image|"
    "img|index|initializer|input|instance|label|last|loss|mask|metric|modifier|monitor|next|output|pad|padding|"
    "partition|per|placeholder|primary|prompt|query|sep|separator|sort|sos|special|split|start|state|stop|target|"
    "text|tik|trigger|unk|unknown|video|action|batch|dataset|id|layer|model|obs|reward|task"
)
# A name that begins or ends with one of these says something about a secret, and does not hold it.
_FIRST_WORDS = {"ask", "has", "max", "min", "n", "no", "num"}
_LAST_WORDS = re.compile(
    "column|count|dim|dir|env|field|file|header|len|length|limit|method|mode|name|path|prefix|size|stdin|suffix|type|"
    "url|var|weight"
)
_NO_VALUE = re.compile(
    r"(?i:true|false|yes|no|none|null|auto|)|\.\.\.|\?\?\?|\**|\$\{.*|\{\w*\}"  # a switch, a blank or a reference
    r"|<[^<>\s]*>|\[[A-Z]+\]|bpe|byte|char|word"  # a tokenizer's
    r"|[a-z]+_id"  # a column
    r"|(~|\.\.?)/.*|.*\.(json|pem|txt|ya?ml)"  # a file
)
_NUMBER = re.compile(r"[-+]?[\d_]*\.?\d+(e[-+]?\d+)?")
_ORDINARY = re.compile(r".{0,3}|[A-Z]?[a-z]{1,12}|[A-Z]?[a-z]{1,12}\d{0,2}([_./ ]([A-Z]?[a-z]{1,12}\d{0,2}|\d{1,3}))+")
# No person makes up such a name, so the words around `token` or `key` need not agree.
RANDOM = r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16,}|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"
_SECTIONS = {"credentials", "password", "passwords", "secrets"}  # whose every key holds one
_FEWEST_DIGITS = 6  # a shorter number under `token` or `key` is an index


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Of `--hf-token`, `hfToken` and `HF_TOKEN` alike."""
    return tuple(word.lower() for word in _WORD.findall(name))


def is_ordinary(value: str) -> bool:
    """A word, a number, or a name such as `val/loss` or `layer1.0.weight`."""
    return bool(_ORDINARY.fullmatch(value.strip("_")) or _NUMBER.fullmatch(value))


def holds_secret(name: str, value: str) -> bool:
    """`name` may be a dotted path. Its last part decides, with the part before it as context."""
    section, _, last = name.rpartition(".")
    own, before = words(last), words(section.rpartition(".")[2])
    if not own or (own[0] in _FIRST_WORDS and is_ordinary(value)) or _LAST_WORDS.fullmatch(own[-1]):
        return False
    is_named = any(map(_ALWAYS.search, own)) or own[-1] in _AT_THE_END or "".join(before) in _SECTIONS
    if is_named and _NUMBER.fullmatch(value):
        is_last = bool(_ALWAYS.search(own[-1])) or own[-1] in _AT_THE_END  # `secret_bits=100` is a size
        return is_last and value not in ("0", "1")  # which are switches
    if before and _AMBIGUOUS.fullmatch(before[-1]) and not is_ordinary(value):  # tokens.hf
        is_named = is_named or _is_credential(before + own, (), value)
    if not (is_named or _is_credential(own, before, value)):
        return False
    return not (_NO_VALUE.fullmatch(value) or (value.startswith("/") and os.path.exists(value)))


def _is_credential(own: tuple[str, ...], before: tuple[str, ...], value: str) -> bool:
    for place, word in enumerate(own):
        if not (match := _AMBIGUOUS.fullmatch(word)):
            continue
        if re.fullmatch(RANDOM, value):
            return True
        glued, kind, plural = match.groups()
        qualifier = glued or "".join(own[:place][-1:])
        if _OF_DATA.fullmatch(qualifier) or (glued and kind != "token" and not _OF_A_SERVICE.fullmatch(glued)):
            continue  # sort_key, monkey
        if _NUMBER.fullmatch(value) and (plural or len(value) < _FEWEST_DIGITS or not value.isdigit()):
            continue
        is_last = place == len(own) - 1
        if any(map(_OF_A_SERVICE.fullmatch, [glued, *own, *(before if is_last else [])])):
            return True
        if is_last and not plural and kind == "token":
            return True
        if own[place + 1 :] in ((), ("value",)) and not plural and (kind != "pat" and not is_ordinary(value)):
            return kind != "pass" or not qualifier
    return False
