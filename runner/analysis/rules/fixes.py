"""Fixes as overrides. Each is empty where the run's config cannot express it, as for a run made by `attach`."""

import math
import re

from runner.analysis.rules.evidence import Evidence

Overrides = tuple[str, ...]


def setting(evidence: Evidence, key: str, value: object) -> Overrides:
    return (f"{key}={value}",) if evidence.config and evidence.setting(key) != value else ()


def learning_rate(evidence: Evidence, factor: float) -> Overrides:
    """The rate times the power of ten nearest to `factor`."""
    rate = evidence.setting("optimizer.lr")
    if not isinstance(rate, int | float) or not 0 < factor < math.inf:
        return ()
    power = round(math.log10(factor)) or (1 if factor > 1 else -1)
    return (f"optimizer.lr={rate * 10.0 ** max(-30, min(power, 30)) or 1e-3:.3g}",)


def initialisation(evidence: Evidence) -> Overrides:
    """Xavier's for tanh and the sigmoid (Glorot and Bengio, 2010), else Kaiming's (He et al., 2015)."""
    names = {name.lower() for column in ("module", "op") for name in evidence.forward[column]}
    name = "xavier" if names & {"tanh", "sigmoid"} and "relu" not in names else "kaiming"
    in_use = evidence.setting("init.name") == name and evidence.setting("init.gain") == 1
    return (f"init={name}",) if evidence.config and not in_use and not evidence.setting("weights") else ()


def hook(evidence: Evidence, name: str, target: str, **fields: object) -> Overrides:
    if not evidence.config or not all(re.fullmatch(r"[\w.+-]+", str(each)) for each in (target, *fields.values())):
        return ()
    while evidence.setting(f"hooks.{name}") is not None:
        name += "_"
    # In quotes, since a path such as 1.10 is no number.
    path = f'"{target}"' if re.fullmatch(r"[\d._e]+|true|false|null", target) else target
    spec = ",".join(f"{field}:{value}" for field, value in {"target": path, **fields}.items())
    return (f"+hooks.{name}={{{spec}}}",)


def without_hook(evidence: Evidence, name: str) -> Overrides:
    return (f"~hooks.{name}",) if re.fullmatch(r"\w+", name) and evidence.setting(f"hooks.{name}") else ()
