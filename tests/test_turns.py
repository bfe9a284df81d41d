"""Steps are counted as the loop takes them: across threads, across stages, and with two passes for one update."""

import asyncio
import concurrent.futures as futures
import threading

import pytest
import torch
import torch.nn.functional as F
from support import record
from torch import nn

import runner
from runner.cli import watched as block

X, Y = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 3
SPEC = {"target": "**", "kind": "param_grad", "slot": "weight"}


@pytest.fixture(autouse=True)
def no_summary(monkeypatch):
    monkeypatch.setattr(block, "_summarise", lambda path: None)


class Loop:
    def __init__(self):
        self.model, self.losses = nn.Linear(4, 3), []
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def fit(self, steps=2, after_forward=lambda: None):
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = F.cross_entropy(self.model(X), Y)
            after_forward()
            loss.backward()
            self.optimizer.step(), self.losses.append(loss.item())


def as_completed(work):
    with futures.ThreadPoolExecutor(1) as pool:
        list(futures.as_completed([pool.submit(work)]))


def in_two_pools(work):
    with futures.ThreadPoolExecutor(1) as first, futures.ThreadPoolExecutor(1) as second:
        for pool in (first, second) * 2:
            pool.submit(work).result()


def while_spinning(work):
    (thread := threading.Thread(target=work)).start()
    while thread.is_alive():
        pass


@pytest.mark.parametrize(
    "hand_over", [as_completed, in_two_pools, while_spinning, lambda work: asyncio.run(asyncio.to_thread(work))]
)
def test_threads_that_take_turns_are_all_followed_however_they_wait(hand_over):
    with runner.watch(SPEC, "run") as session:
        loop = Loop()
        loop.fit(), hand_over(loop.fit), loop.fit()
    assert list(runner.load_metrics(session).loss) == loop.losses and not record("run")["notes"]


def test_a_thread_that_trains_in_the_middle_of_a_step_is_left_out():
    other = Loop()
    with runner.watch(SPEC, "run") as session:
        loop = Loop()
        loop.fit(), loop.fit(after_forward=lambda: as_completed(other.fit))
    assert list(runner.load_metrics(session).loss) == loop.losses and "second thread" in str(record("run")["notes"])


def test_a_thread_that_trains_while_the_session_is_paused_is_noted():
    with runner.watch(SPEC, "run"), futures.ThreadPoolExecutor() as pool:
        (own := Loop()).fit()
        with runner.attach(own.model, SPEC, "own"):
            pool.submit(lambda: Loop().fit()).result()
    assert "second thread" in str(record("run")["notes"])


def test_an_optimizer_that_is_made_after_a_step_begins_a_new_one():
    with runner.watch(SPEC, "run") as session:
        (loop := Loop()).fit(3)
        calibrated = nn.ModuleDict({"model": loop.model})
        calibrated.temperature = nn.Parameter(torch.tensor([1.5]))
        with torch.no_grad():
            scores = loop.model(X)
        optimizer = torch.optim.LBFGS([calibrated.temperature], lr=0.01, max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := F.cross_entropy(scores / calibrated.temperature, Y)).backward()
            return loss

        first = optimizer.step(closure).item()
    assert list(runner.load_metrics(session).query("phase == 'train'").loss) == [*loop.losses, first]
    assert record("run")["metrics"]["train_loss"] == pytest.approx(sum(loop.losses) / 3)


@pytest.mark.parametrize("way", ["watch", "attach"])
@pytest.mark.parametrize("values_of", [torch.Tensor.detach, lambda weight: weight.data])
def test_two_passes_for_one_update_are_one_step_with_the_loss_of_the_first(way, values_of):
    model, losses, norms = nn.Linear(4, 3), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    opened = runner.watch(SPEC, "run") if way == "watch" else runner.attach(model, SPEC, "run", optimizer=optimizer)
    with opened as session:
        for _ in range(3):
            (loss := F.cross_entropy(model(X), Y)).backward()
            ascents = [each.grad / 2 for each in model.parameters()]
            for each, ascent in zip(model.parameters(), ascents):
                values_of(each).add_(ascent)
            optimizer.zero_grad()
            F.cross_entropy(model(X), Y).backward()
            for each, ascent in zip(model.parameters(), ascents):
                values_of(each).sub_(ascent)
            losses.append(loss.item()), norms.append(model.weight.grad.norm().item())
            optimizer.step(), optimizer.zero_grad()
            if way == "attach":
                session.step()
    assert list(runner.load_metrics(session).loss) == losses and not record("run")["notes"]
    assert list(runner.load(session).norm) == pytest.approx(norms) and record("run")["steps"] == 3


def test_a_loop_that_goes_on_by_hand_has_a_step_for_each_update_after_the_first():
    with runner.watch(SPEC, "run") as session:
        (loop := Loop()).fit()
        for _ in range(5):
            loop.model.zero_grad()
            (loss := F.cross_entropy(loop.model(X), Y)).backward()
            loop.model.weight.detach().sub_(loop.model.weight.grad), loop.losses.append(loss.item())
    assert list(runner.load_metrics(session).loss) == loop.losses[:3] + loop.losses[4:]
    assert "count as one step" in str(record("run")["notes"])
