"""Several ranks under torchrun, with DDP or FSDP2."""

import contextlib
import os
import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runner.errors import RunnerError


def rank() -> int:
    """Known before any process group is, so that only rank 0 ever prints."""
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextlib.contextmanager
def process_group(strategy: str, device: torch.device) -> Iterator[None]:
    if strategy == "single" and world_size() > 1:
        raise RunnerError(f"{world_size()} ranks were started. Add trainer.strategy=ddp or trainer.strategy=fsdp.")
    if strategy == "single" or dist.is_initialized():
        yield
        return
    if "RANK" not in os.environ:
        raise RunnerError(
            f"trainer.strategy={strategy} needs ranks. Start it as: torchrun --nproc-per-node 2 -m runner ..."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone


def wrap(model: nn.Module, strategy: str, device: torch.device) -> nn.Module:
    if strategy == "ddp":
        # A layer that is cut off from the loss is something to diagnose, not a reason to stop.
        warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
        return DistributedDataParallel(model, find_unused_parameters=True)
    if strategy == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for block in _blocks(model):
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh, reshard_after_forward=True)  # or an evaluation would leave it gathered
    return model


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost ModuleLists are gathered one at a time. A shared parameter rules that out."""
    if len(list(model.parameters())) != len(list(model.named_parameters(remove_duplicate=False))):
        return []
    if isinstance(model, nn.ModuleList):
        return [
            block
            for block in model
            if list(block.parameters()) and not isinstance(block, nn.ModuleList | nn.ModuleDict)
        ]
    return [block for child in model.children() for block in _blocks(child)]
