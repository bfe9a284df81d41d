"""The thresholds of each diagnosis rule, which `diagnose.<rule>.<name>` overrides."""

from collections.abc import Mapping
from typing import Any

from runner import values
from runner.errors import RunnerError

DEFAULTS: dict[str, dict[str, float]] = {
    "nonfinite": {},
    "vanishing_gradient": {"ratio": 100},
    "exploding_gradient": {"ratio": 100},
    "dead_units": {"fraction": 0.5},
    "saturated_units": {"fraction": 0.5},
    "no_gradient": {},
    "not_updated": {},
    "update_ratio": {"low": 1e-5, "high": 1e-1},
    "input_scale": {},
    "loss_spike": {},
    "loss_stalled": {},
    "overfit": {},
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
