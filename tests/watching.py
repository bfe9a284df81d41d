"""Run a step under `attach`, and get back what it stored."""

import contextlib
import warnings

import torch
from support import record
from torch import nn

import runner

CALL_KINDS = ["input", "output", "grad_input", "grad_output"]


class Seen:
    """Filled in when the block ends."""

    def rows(self, **wanted):
        found = self.trace
        for column, value in wanted.items():
            found = found[found[column] == value]
        return found

    def tensors(self, **wanted):
        return [runner.load_tensor(self.path, row) for _, row in self.rows(action="save", **wanted).iterrows()]

    def values(self, **wanted):
        return [tensor.tolist() for tensor in self.tensors(**wanted)]

    def reasons(self):
        return " | ".join(f"{e['target']}: {e['reason']}" for e in self.record["never_fired"] + self.record["notes"])


@contextlib.contextmanager
def watched(model, *specs, step=True, **options):
    seen = Seen()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The hook .* never fired")
        with runner.attach(model, list(specs), "run", **options) as session:
            seen.session = session
            yield seen
            if step:
                session.step()
    seen.path, seen.trace, seen.record = session.path, runner.load(session.path), record(session.path)


def save(target, kind, **fields):
    return {"target": target, "kind": kind, "action": "save", **fields}


def scale(target, kind, factor, **fields):
    return {"target": target, "kind": kind, "action": "scale", "factor": factor, **fields}


class Net(nn.Module):
    """A model in one line: `Net(lambda self, x: self.a(x) + x, a=nn.Tanh())`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows, dtype=torch.float32)
    return layer


def leaf(*values):
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


def assert_untouched(model):
    for module in model.modules():
        for name, table in vars(module).items():
            if "hooks" in name and isinstance(table, dict):
                assert not table or "load_state_dict" in name, name
                assert not getattr(table, "__dict__", None), name
    assert not torch.overrides._get_current_function_mode_stack()
    assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
