"""The parameter kinds, which fire around each optimizer's step."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.hooks import private, shards
from runner.hooks.layout import WatchedParameter
from runner.hooks.recorder import Recorder
from runner.hooks.taps import Tap, When

Found = list[tuple[WatchedParameter, nn.Parameter]]


class ParameterHooks:
    def __init__(
        self, recorder: Recorder, watched: list[WatchedParameter], optimizers: list[Optimizer], scaler: Any, rank: int
    ) -> None:
        self.steps_taken = 0  # by all optimizers, in this step of the session
        self._recorder = recorder
        self._watched = watched
        self._optimizers = optimizers
        self._scaler = scaler
        self._rank = rank
        self._bits = functools.reduce(int.__or__, (t.bit for w in watched for ts in w.taps.values() for t in ts), 0)
        # What has been read and must not be again: a kind, and its optimizer (None for unheld parameters).
        self._done: set[tuple[str, Optimizer | None]] = set()
        self._stepped: set[Optimizer] = set()
        self._before: list[tuple[list[Tap], nn.Parameter, Tensor]] = []
        self._spent: dict[Optimizer, list[tuple[int, int]]] = {}
        self._depth = 0
        self._scale_of_last_pass: Tensor | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._before_step))
                stack.enter_context(optimizer.register_step_post_hook(self._after_step))
            if self._scaler is not None:
                stack.enter_context(self._meeting_scaler())
            yield

    def grads_ready(self, optimizer: Optimizer | None = None) -> None:
        if not self._due():
            return
        for each in [optimizer] if optimizer else self._optimizers:
            # Of a GAN's two optimizers, one still holds the gradients of its last step.
            if optimizer or (each not in self._stepped and _versions(each) not in ([], self._spent.get(each))):
                self._read("param_grad", each)
        if len(self._optimizers) < 2:
            self._read("param_grad", None)

    def read_without_step(self) -> None:
        """For a backward pass that no update follows."""
        for optimizer in self._optimizers if self._due() else ():
            self._prepare(optimizer)

    def after_backward(self) -> None:
        """Read unheld parameters now: an optimizer that we were not given may move them before the step ends."""
        if not self._due():
            return
        if (scale := private.loss_scale(self._scaler)) is not None:
            self._scale_of_last_pass = scale.clone()  # `scaler.update()` overwrites it
        if not any(tap.spec.changes for each in self._watched for tap in each.taps["param"]):
            self._read("param", None)

    def end_step(self) -> None:
        if self._due():
            if self._recorder.clock.step_phase == "train":
                self._read("param_grad", None)
            self._read("param", None)
        self._done.clear()
        self._stepped.clear()
        self._before.clear()
        self.steps_taken = self._depth = 0

    def _due(self) -> int:
        clock = self._recorder.clock
        due = clock.due[clock.step_phase] & self._bits
        clock.ever_due |= due
        return due

    @contextlib.contextmanager
    def _meeting_scaler(self) -> Iterator[None]:
        """On overflow a GradScaler skips the optimizer's step and its hooks. That step matters most."""
        original, previous = self._scaler.step, vars(self._scaler).get("step")

        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if optimizer not in self._optimizers:
                return original(optimizer, *args, **kwargs)
            taken = self.steps_taken
            result = original(optimizer, *args, **kwargs)
            if self.steps_taken == taken:
                self._skipped(optimizer)
            return result

        vars(self._scaler)["step"] = step
        try:
            yield
        finally:
            del vars(self._scaler)["step"]
            if previous:
                vars(self._scaler)["step"] = previous

    def _skipped(self, optimizer: Optimizer) -> None:
        if due := self._due():
            self._prepare(optimizer)
            taps = [tap for each, _ in self._held_by(optimizer) for tap in each.taps["update"] if tap.bit & due]
            self._recorder.note(taps, "the GradScaler skipped some steps after an overflow, which have no update")
        self._finish(optimizer)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1  # a subclass that calls super().step() runs the hooks twice
        if self._depth > 1 or not (due := self._due()):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._prepare(optimizer)
        else:
            self._read("param", optimizer)
        self._before = [
            (taps, parameter, parameter.detach().clone())
            for each, parameter in self._held_by(optimizer)
            if (taps := self._wanted(each.taps["update"], due, parameter))
        ]
        if closure is None:
            return None
        wrapped = self._reading_after(closure, optimizer)
        return ((args[0], wrapped, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": wrapped})

    def _reading_after(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        """A closure computes the gradients inside the step. L-BFGS calls it often: the first call gets the rows."""

        def wrapped() -> Any:
            repeated = ("param_grad", optimizer) in self._done
            loss = closure()
            if repeated:
                self._run_kind("param_grad", optimizer, quiet=True)
            self._read("param_grad", optimizer)
            return loss

        return wrapped

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        while self._before:
            self._update(*self._before.pop(0))
        self.steps_taken += 1
        self._finish(optimizer)

    def _prepare(self, optimizer: Optimizer) -> None:
        self._read("param_grad", optimizer)
        self._read("param", optimizer)

    def _finish(self, optimizer: Optimizer) -> None:
        self._done -= {("param_grad", optimizer), ("param", optimizer)}
        self._stepped.add(optimizer)
        if len(self._optimizers) > 1:
            self._spent[optimizer] = _versions(optimizer)

    def _held_by(self, optimizer: Optimizer | None) -> Found:
        holders = [optimizer] if optimizer else self._optimizers
        held = {id(parameter) for each in holders for group in each.param_groups for parameter in group["params"]}
        found = [(each, parameter) for each in self._watched if _has_values(parameter := each.get())]
        for each, parameter in found:
            # It stays so: after an evaluation, FSDP leaves a gathered copy in the parameter's place.
            each.was_held |= id(parameter) in held
        return [(each, p) for each, p in found if (id(p) in held if optimizer else not each.was_held)]

    def _wanted(self, taps: list[Tap], due: int, tensor: Tensor) -> list[Tap]:
        """Rank 0 speaks for a tensor that every rank holds whole. The others only follow its changes."""
        taps = [tap for tap in taps if tap.bit & due]
        return [tap for tap in taps if tap.spec.changes] if self._rank and not shards.is_sharded(tensor) else taps

    def _read(self, kind: str, optimizer: Optimizer | None) -> None:
        if (kind, optimizer) not in self._done:
            self._done.add((kind, optimizer))
            self._run_kind(kind, optimizer)

    def _run_kind(self, kind: str, optimizer: Optimizer | None, quiet: bool = False) -> None:
        due, loss_scale = self._due(), None
        if not any(each.taps[kind] for each in self._watched):
            return
        if kind == "param_grad" and self._scaler is not None:
            loss_scale = self._loss_scale(optimizer)
        for each, parameter in self._held_by(optimizer):
            if not (taps := self._wanted(each.taps[kind], due, parameter)):
                continue
            tensor = parameter if kind == "param" else parameter.grad
            if tensor is None:
                for tap in taps:
                    tap.obstacle = _why_no_gradient(parameter, optimizer)
            elif (result := self._run(taps, tensor, quiet=quiet, loss_scale=loss_scale)) is not None:
                if tensor.is_sparse:
                    parameter.grad = result
                else:
                    tensor.detach().copy_(result)  # in place: DDP's buckets may be this very memory

    def _loss_scale(self, optimizer: Optimizer | None) -> Tensor | None:
        """The scale that these gradients still carry. Nobody unscales those that no optimizer holds."""
        if optimizer is None:
            return self._scale_of_last_pass
        return private.loss_scale(self._scaler) if private.still_scaled(self._scaler, optimizer) else None

    def _update(self, taps: list[Tap], parameter: nn.Parameter, before: Tensor) -> None:
        after = parameter.detach()
        wide = torch.promote_types(after.dtype, torch.float32)
        update = after.to(wide) - before.to(wide)
        result = self._run(taps, update, before=before, dtype=after.dtype)
        if result is not None:  # Values that no action touched keep their bits.
            after.copy_(torch.where(result == update, after, (before + result).to(after.dtype)))

    def _run(
        self, taps: list[Tap], tensor: Tensor, quiet: bool = False, before: Tensor | None = None, **options: Any
    ) -> Tensor | None:
        """The changed tensor, or None if the taps only read."""
        whole = None
        if shards.is_sharded(tensor):
            whole = tensor.detach()
            by_piece = shards.pieces_suffice(whole, taps)
            tensor = shards.values(whole, by_piece)
            before = None if before is None else shards.values(before, by_piece)
            options["shard_of"] = whole.shape if by_piece else None
        quiet = quiet or bool(self._rank and not options.get("shard_of"))
        more = None if before is None or quiet else {"ratio": self._recorder.measure(before)}
        if tensor.requires_grad:
            tensor = tensor.detach()
        when = When(self._recorder.clock.step_phase)
        result = self._recorder.run(taps, tensor, when, taps[0].slot, quiet=quiet, more=more, **options)
        if result is tensor:
            return None
        return result if whole is None else shards.like(whole, result, bool(options["shard_of"]))


def _has_values(parameter: Any) -> bool:
    return isinstance(parameter, Tensor) and not nn.parameter.is_lazy(parameter)


def _versions(optimizer: Optimizer) -> list[tuple[int, int]]:
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    return [(id(gradient), private.version_of(gradient)) for gradient in gradients]


def _why_no_gradient(parameter: nn.Parameter, optimizer: Optimizer | None) -> str:
    if not parameter.requires_grad:
        return "it is frozen (requires_grad is off)"
    cleared = "" if optimizer else ", or it was cleared before session.step() and attach has no optimizer for it"
    return f"its .grad is None: no backward pass reached it{cleared}"
