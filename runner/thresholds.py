"""The thresholds of each diagnosis rule, which `diagnose.<rule>.<name>` overrides."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner import values
from runner.errors import RunnerError

# docs/diagnose.md says what each one means.
DEFAULTS: dict[str, dict[str, float]] = {
    "nonfinite": {"overflows": 20},
    "vanishing_gradient": {"ratio": 100},
    "exploding_gradient": {"ratio": 100, "growth": 100, "norm": 1e4},
    "dead_units": {"fraction": 0.5, "severe": 0.9, "output_fraction": 0.01, "firings": 3},
    "saturated_units": {"fraction": 0.5},
    "no_gradient": {"steps": 5},
    "not_updated": {},
    "update_ratio": {"low": 1e-5, "high": 1e-1},
    "input_scale": {"low": 0.01, "high": 10},
    "loss_spike": {"factor": 4, "rise": 0.5},
    "loss_stalled": {"improvement": 0.05, "steps": 50},
    "overfit": {"rise": 0.2, "gap": 0.3},
}


def resolve(section: Any) -> dict[str, dict[str, float]]:
    """Each rule's thresholds, with a config's `diagnose` section applied. `enabled: false` drops a rule."""
    if not isinstance(section, Mapping) or not all(isinstance(given, Mapping) for given in section.values()):
        raise RunnerError("diagnose takes thresholds by rule, as in diagnose.dead_units.fraction=0.8.")
    values.known_keys(section, "diagnose.", DEFAULTS)
    resolved = {}
    for rule, defaults in DEFAULTS.items():
        given, prefix = dict(section.get(rule, {})), f"diagnose.{rule}."
        values.known_keys(given, prefix, [*defaults, "enabled"])
        if values.flag(given.pop("enabled", True), f"{prefix}enabled"):
            resolved[rule] = defaults | {name: values.number(v, prefix + name, 0) for name, v in given.items()}
    return resolved


def overridden(section: Any, overrides: Sequence[str]) -> Any:
    """A config's `diagnose` section with lines such as `diagnose.dead_units.fraction=0.8` applied."""
    resolve(section)
    changed = {rule: dict(given) for rule, given in section.items()}
    for line in values.as_list(overrides):
        key, equals, value = str(line).lstrip("+").partition("=")
        names = key.split(".")
        if not equals or len(names) != 3 or names[0] != "diagnose":
            raise RunnerError(
                f"'{line}' is not a threshold. Write one as in diagnose.dead_units.fraction=0.8; "
                "to measure the effect of other overrides, use `trial`."
            )
        changed.setdefault(names[1], {})[names[2]] = value
    return changed
