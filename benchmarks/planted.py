"""A model in which only chosen layers can read a word, made by masking attention inside `transformers`.

The mask is part of the blocks' own `forward`, and holds however prompts share a pass.
This file shares no code with the package, and `check` uses plain passes alone.
"""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor


@dataclass
class Plant:
    """Later tokens see the positions `word` only in `layers`; if `direct`, only the token at `last` does."""

    word: range = range(0)
    last: int = 0  # the position of the prompt's last token
    layers: Collection[int] = ()
    direct: bool = False

    def hidden(self, visible: Tensor, layer: int) -> Tensor:
        """A token's position is its rank among the keys that a query sees.

        That fails where the word has been cut already, and nothing is left to hide. No last token there sees all keys.
        """
        keys, queries = visible.cumsum(-1) - 1, visible.sum(-1, keepdim=True) - 1
        uncut = (visible & (queries >= self.last)).any(-2)[..., None]
        edges = uncut & (keys >= self.word.start) & (keys < self.word.stop) & (queries >= self.word.stop)
        if layer not in self.layers:
            return edges
        return edges & (queries != self.last) if self.direct else torch.zeros_like(edges)


def blocks_of(hf: Any) -> torch.nn.ModuleList:
    return next(each for each in hf.modules() if isinstance(each, torch.nn.ModuleList))


def _masked(kind: Any, plant: Plant, layer: int) -> type:
    signature = inspect.signature(kind.forward)

    @wraps(kind.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        stream, mask = call.arguments["hidden_states"], call.arguments.get("attention_mask")
        if mask is None:
            mask = torch.ones(1, 1, stream.shape[1], stream.shape[1], dtype=torch.bool).tril()
        visible = mask if mask.dtype == torch.bool else mask == 0
        closed = ~visible | plant.hidden(visible, layer)
        call.arguments["attention_mask"] = stream.new_zeros(closed.shape).masked_fill(closed, -torch.inf)
        return kind.forward(*call.args, **call.kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})


def plant_in(hf: Any) -> Plant:
    """Changes `hf`. The result steers it, and every copy made of it afterwards; at first it hides nothing."""
    plant = Plant()
    for layer, block in enumerate(blocks_of(hf)):
        block.__class__ = _masked(type(block), plant, layer)
    return plant


@torch.no_grad()
def check(hf: Any, word: range, layer: int, text: Sequence[int], counterfactual: Sequence[int]) -> None:
    """Assert that block `layer` carries the swap to the last token, and that no other block reads the word.

    Three rows run: the text, the counterfactual, and the counterfactual with the text's word shown to that block
    alone. If no other block reads the word, the third row's later tokens are the text's throughout.
    """
    blocks, streams = blocks_of(hf), []

    def show_text(block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        stream = args[0].clone()
        stream[2, word] = stream[0, word]
        return stream, *args[1:]

    def restore(block: Any, args: object, output: Tensor) -> Tensor:
        output[2, word] = output[1, word]
        return output

    handles = [blocks[layer].register_forward_pre_hook(show_text), blocks[layer].register_forward_hook(restore)]
    handles += [block.register_forward_hook(lambda block, args, output: streams.append(output)) for block in blocks]
    hf.base_model(torch.tensor([text, counterfactual, counterfactual]), use_cache=False)
    for handle in handles:
        handle.remove()
    ours, theirs, shown = torch.stack(streams, 1)[:, :, word.stop :]
    swapped, leaked = ((other - ours).norm(dim=-1) / ours.norm(dim=-1) for other in (theirs, shown))  # [layer, pos]
    assert (swapped[:layer] < 1e-5).all(), f"The word is read before block {layer}."
    assert swapped[layer, -1] > 1e-5, f"Block {layer} does not carry the word to the last token."
    assert (leaked < 1e-5).all(), f"The word is read after block {layer}."
