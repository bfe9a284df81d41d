"""Hook specs under Transformers' Trainer.

trainer = transformers.Trainer(model, args, callbacks=[HookCallback("health", "outputs/mine")])
"""

from pathlib import Path
from typing import Any

from accelerate.state import GradientState
from transformers import TrainerCallback

from runner.integrations.driver import Driver
from runner.trace.stored import PathLike


class HookCallback(TrainerCallback):
    """`hooks` and `path` are those of `runner.attach`. A row's step is `state.global_step` as its step began."""

    def __init__(self, hooks: Any = "backward_norms", path: PathLike | None = None) -> None:
        self._driver = Driver(hooks, path)

    @property
    def path(self) -> Path | None:
        return self._driver.path

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs["optimizer"]
        watch = self._driver.open(kwargs["model"], [optimizer], getattr(optimizer, "scaler", None))
        accumulation = GradientState()

        def read_before_clipping() -> None:  # The Trainer has no event between its last backward pass and its clip.
            if accumulation.sync_gradients:
                watch.parameters.grads_ready()

        watch.gradients.after_pass.append(read_before_clipping)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.begin(state.global_step, int(state.epoch or 0))

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = {name: value for name, value in kwargs["logs"].items() if isinstance(value, int | float)}
        self._driver.add({name: logs[name] for name in ("loss", "learning_rate") if name in logs}, "train")
        timings = ("_runtime", "_per_second", "_time")
        scores = {
            name[5:]: value for name, value in logs.items() if name.startswith("eval_") and not name.endswith(timings)
        }
        self._driver.add(scores, "eval")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.close()
