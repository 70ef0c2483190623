"""The designs that lost to the one in the package. Both use its slots and its dictionary."""

from functools import cache
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindcraft_tl.base.swaps import Swap
from mindcraft_tl.discover.suggest import MIN_SLOTS, propose
from mindcraft_tl.discover.words import Slot, find_slots
from mindcraft_tl.model.encoders import fill_blanks

CAUSAL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def without_judge(text: str, n: int) -> list[Swap]:
    """The masked model's best fit for each word."""
    slots = find_slots(text, MIN_SLOTS)
    filled = zip(slots, fill_blanks([slot.pieces for slot in slots]), strict=True)
    best = [proposal for slot, log_probs in filled for proposal in propose(slot, log_probs)[:1]]
    return [each.slot.swap(each.replacement) for each in sorted(best, key=lambda each: -each.fit)[:n]]


@cache
def _causal() -> tuple[Any, Any, torch.Tensor]:
    network = AutoModelForCausalLM.from_pretrained(CAUSAL, dtype=torch.float32)
    embeddings = network.get_input_embeddings().weight.detach()
    return (
        AutoTokenizer.from_pretrained(CAUSAL),
        network,
        torch.nn.functional.normalize(embeddings - embeddings.mean(0)),
    )


def _best_causal(slot: Slot) -> tuple[float, str] | None:
    tokenizer, network, directions = _causal()
    space = " " * slot.pieces[0].endswith(" ")
    left = [tokenizer.bos_token_id, *tokenizer.encode(slot.pieces[0].removesuffix(" "))]
    word, right = tokenizer.encode(space + slot.word), tokenizer.encode(slot.pieces[1])[:5]
    prefix = network(torch.tensor([left]), logits_to_keep=1)
    fit = prefix.logits[0, -1].log_softmax(-1) + 12 * directions @ directions[word].mean(0)
    entries = {index: tokenizer.decode([index]) for index in fit.topk(80).indices.tolist()}
    kept = [i for i, entry in entries.items() if entry == space + entry.strip() and slot.admits(entry.strip())][:8]
    if not kept:
        return None
    rows = torch.tensor([[index, *right] for index in kept])
    prefix.past_key_values.batch_repeat_interleave(len(kept))
    log_probs = network(rows, past_key_values=prefix.past_key_values).logits.log_softmax(-1)
    follows = log_probs[:, :-1].gather(-1, rows[:, 1:, None]).sum((1, 2))
    alike = directions[kept] @ directions[word].mean(0)
    merit = fit[kept] + follows - follows.max() - 24 * (alike - 0.5).clamp(min=0)  # the nearest words are synonyms
    return float(merit.max()), entries[kept[int(merit.argmax())]].strip()


@torch.no_grad()
def causal_only(text: str, n: int) -> list[Swap]:
    """A causal model alone: likely next words, ranked again by how likely they leave the five tokens that follow."""
    scored = [(*best, slot) for slot in find_slots(text, MIN_SLOTS) if (best := _best_causal(slot))]
    return [slot.swap(replacement) for _, replacement, slot in sorted(scored, key=lambda each: -each[0])[:n]]
