"""The least time that the products with a model's weights can take for some prompts, on this CPU."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from timing import seconds
from torch.nn.functional import linear

Product = tuple[int, int, int]  # rows, inputs, outputs


def distinct_tokens(prompts: Sequence[Sequence[int]]) -> int:
    return len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})


def products(cfg: Any, prompts: Sequence[Sequence[int]]) -> Counter[Product]:
    """A shared token counts once. In the last two layers, only what the last tokens' values depend on counts."""
    every, last = distinct_tokens(prompts), len(prompts)
    d, queries, values = cfg.d_model, cfg.n_heads * cfg.d_head, (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
    rest = [(d, queries), (queries, d), *[(d, cfg.d_mlp)] * (1 + cfg.gated_mlp), (cfg.d_mlp, d)]
    needed = Counter({(every, d, values): 2 * (cfg.n_layers - 1)})
    needed.update([(every, *shape) for shape in rest] * (cfg.n_layers - 2))
    needed.update((last, *shape) for shape in [*rest, (d, values)])
    return needed


@torch.no_grad()
def best_seconds(product: Product, repeats: int = 5) -> float:
    """The quickest run of BLAS and of oneDNN, on a weight in either order or packed ahead, and already in cache."""
    rows, inputs, outputs = product
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
    orders = [weight, weight.T.contiguous().T]
    ways = [partial(linear, x, each) for each in orders]
    for each in (*orders, torch.ops.mkldnn._reorder_linear_weight(weight, rows)):
        ways.append(partial(torch.ops.mkldnn._linear_pointwise, x, each, None, "none", [], ""))
    return min(seconds(way) for way in ways for _ in range(repeats))


def floor_seconds(needed: Counter[Product]) -> float:
    return sum(count * best_seconds(product) for product, count in needed.items())
