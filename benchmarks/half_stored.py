"""A float32 model in little over half the memory, for checkpoints that were published in bfloat16.

On a CPU without bfloat16 instructions, bfloat16 arithmetic is several times slower than float32. So the linear layers
keep their weights as published, and widen each just before its use. Widening is exact.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import mindcraft_tl as mc


def _widened(weight: Tensor, room: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, room[: weight.numel()].view_as(weight).copy_(weight), bias)


def load_half_stored(name: str) -> Any:
    model = mc.load(name, "bfloat16", "cpu")
    layers = [
        each.original_component
        for each in model.blocks.modules()
        if isinstance(getattr(each, "original_component", None), torch.nn.Linear)
    ]
    weights, room = [layer.weight.data for layer in layers], torch.empty(max(each.weight.numel() for each in layers))
    for layer in layers:
        layer.weight.data = torch.zeros(()).expand(layer.weight.shape)  # a shape and a dtype, in no memory
    model.original_model.float()
    model.cfg.dtype = torch.float32
    for layer, weight in zip(layers, weights, strict=True):
        layer.forward = partial(_widened, weight, room, layer.bias)
    return model
