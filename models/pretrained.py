"""Other libraries' models, by name."""

import torch
from torch import nn

from runner.errors import RunnerError, suggest


def causal_lm(name: str, **options: object) -> nn.Module:
    """A Hugging Face language model, from the hub or a folder. `options` go to `from_pretrained`."""
    try:
        import transformers
    except ImportError:
        raise RunnerError("model=hf needs an extra. In the checkout, run: pip install '.[transformers]'") from None
    given = {key: value for key, value in options.items() if value is not None}
    # Weights that were stored in 16 bits are too coarse to take small updates.
    defaults = {"dtype": torch.float32, "trust_remote_code": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(str(name), **defaults | given)
    model.config.use_cache = False  # which serves only to generate text
    built: nn.Module = model
    return built


def classifier(name: str, num_classes: int, pretrained: bool | str = False, **options: object) -> nn.Module:
    """One of torchvision's classifiers. A pretrained one gets a new head, unless it has as many classes already."""
    from torchvision import models

    known = models.list_models(module=models)
    if str(name).lower() not in known:
        raise RunnerError(f"model.name: torchvision has no classifier '{name}'. {suggest(name, known)}")
    # These two warn unless they are told to do what they do anyway.
    usual = {"init_weights": True} if str(name).lower() in ("googlenet", "inception_v3") else {}
    model: nn.Module = models.get_model(name, num_classes=num_classes, **usual | options)
    if not pretrained:
        return model
    fresh, model = model, models.get_model(name, weights="DEFAULT" if pretrained is True else pretrained, **options)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            new = fresh.get_submodule(path)
            if new.get_parameter("weight").shape != layer.weight.shape:
                model.set_submodule(path, new)
    return model
