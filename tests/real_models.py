"""Well-known architectures at small sizes: each gives a model, its input, and its blocks to checkpoint."""

import functools

import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint


def resnet18():
    model = torchvision.models.resnet18(num_classes=4)
    return model, torch.randn(2, 3, 32, 32), [model.layer1, model.layer3]


def mobilenet():
    model = torchvision.models.mobilenet_v3_small(num_classes=4)
    return model, torch.randn(3, 3, 32, 32), list(model.features[1:5])


def vit():
    model = torchvision.models.VisionTransformer(16, 8, 2, 2, 16, 32, num_classes=4)
    nn.init.normal_(model.heads.head.weight)  # zero by default, which would make every gradient zero
    return model, torch.randn(2, 3, 16, 16), list(model.encoder.layers)


def encoder():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    return nn.Sequential(nn.Linear(16, 16), layers), torch.randn(2, 5, 16), list(layers.layers)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.lstm = nn.LSTM(8, 8, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(8, 4)

    def forward(self, ids):
        return self.head(self.recur(self.embedding(ids)))

    def recur(self, x):
        output, (hidden, cell) = self.lstm(x)
        return output.mean(1) + hidden[-1] * cell[0]


def lstm():
    model = Recurrent()
    return model, torch.randint(20, (2, 5)), [model]


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 30, "n_positions": 8}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
    return model.train(), torch.randint(30, (2, 6)), []


MODELS = [resnet18, mobilenet, vit, encoder, lstm, gpt2]


def build(make, reentrant=None, device="cpu"):
    """`reentrant` None is no checkpointing."""
    torch.manual_seed(0)
    model, x, blocks = make()
    if reentrant is not None and not blocks:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.disable_input_require_grads()  # a hook of Transformers' own, for frozen embeddings
    for block in blocks if reentrant is not None else ():
        name = "recur" if isinstance(block, Recurrent) else "forward"
        setattr(block, name, functools.partial(_checkpointed, getattr(block, name), reentrant))
    return model.to(device), x.to(device)


def _checkpointed(function, reentrant, *args, **kwargs):
    return checkpoint(functools.partial(function, **kwargs), *args, use_reentrant=reentrant)


def loss_of(model, x, dtype=None):
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        output = model(x)
    return getattr(output, "logits", output).float().sin().mean()


def train(model, x, dtype, optimizer, after_step=lambda: None, scaler=None):
    """Three steps and an evaluation. Returns all that they leave behind."""
    for _ in range(3):
        optimizer.zero_grad()
        loss = loss_of(model, x, dtype)
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        after_step()
    with torch.no_grad():
        evaluated = loss_of(model.eval(), x, dtype)
    random = torch.cuda.get_rng_state() if x.is_cuda else torch.get_rng_state()
    return {**model.state_dict(), "evaluation": evaluated, "random state": random}
