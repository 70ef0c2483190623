"""Other ways of running the same texts. Each tokenises and runs the model, and computes no paths or scores."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer


@torch.no_grad()
def cache_loop(model: Any, texts: Iterable[str]) -> None:
    for text in texts:
        model.run_with_cache(text, prepend_bos=False, names_filter=lambda name: name.endswith("hook_v"))


def plain_body(name: str) -> tuple[Any, Any]:
    """The `transformers` model without its unembedding, and its tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModel.from_pretrained(name, dtype=torch.float32), tokenizer


@torch.no_grad()
def padded_batches(body: Any, tokenizer: Any, batches: Iterable[Sequence[str]]) -> None:
    for texts in batches:
        body(**tokenizer(texts, return_tensors="pt", padding=True), use_cache=False)


def sorted_batches(body: Any, tokenizer: Any, texts: Sequence[str], size: int) -> None:
    lengths = dict(zip(texts, map(len, tokenizer(texts)["input_ids"]), strict=True))
    ordered = sorted(texts, key=lengths.__getitem__)
    padded_batches(body, tokenizer, (ordered[start : start + size] for start in range(0, len(ordered), size)))


@torch.no_grad()
def nnsight_batches(model: Any, batches: Iterable[Sequence[str]]) -> None:
    """One trace for each batch, which saves the last token's values and stops at the last of them."""
    projections = [each for name, each in model.named_modules() if name.endswith(("c_attn", "v_proj"))]
    for texts in batches:
        with model.trace(texts) as tracer:
            for projection in projections:
                projection.output[:, -1].save()
            tracer.stop()
