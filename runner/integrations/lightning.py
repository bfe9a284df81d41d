"""Hook specs under Lightning's Trainer.

trainer = lightning.Trainer(callbacks=[HookCallback("health", "outputs/mine")])
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from runner.errors import warn
from runner.integrations.driver import Driver
from runner.trace.stored import PathLike


class HookCallback(Callback):
    """`hooks` and `path` are those of `runner.attach`. A row's step is `trainer.global_step` as its batch began."""

    def __init__(self, hooks: Any = "backward_norms", path: PathLike | None = None) -> None:
        self._driver = Driver(hooks, path)

    @property
    def path(self) -> Path | None:
        return self._driver.path

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" and not self._driver.has_run:
            warn("HookCallback watches trainer.fit only, so nothing is recorded. Put this call inside runner.attach.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._driver.open(pl_module, trainer.optimizers, getattr(trainer.precision_plugin, "scaler", None))

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._driver.begin(trainer.global_step, trainer.current_epoch)
        self._begin_batch("train")

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if watch := self._driver.watch:  # Lightning clips next
            watch.parameters.grads_ready(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._end_batch()
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            # Lightning has divided it by the accumulation, even where an epoch's last step has fewer batches.
            self._driver.add({"loss": outputs["loss"].detach() * trainer.accumulate_grad_batches}, "train")

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._begin_batch("eval")

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._end_batch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = {name: value for name, value in trainer.callback_metrics.items() if name.startswith(("val_", "val/"))}
        self._driver.add({name[4:]: value for name, value in logged.items() if value.numel() == 1}, "eval")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._driver.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._driver.close(exception)

    def _begin_batch(self, phase: str) -> None:
        """`training_step` need not call `forward`, so the batch itself counts as the outermost call."""
        if watch := self._driver.watch:
            watch.calls.push(None, phase)

    def _end_batch(self) -> None:
        if watch := self._driver.watch:
            watch.calls.unwind()
