"""Cut attention on plain `transformers`: one whole pass for each cut, with a mask for each block. It shares no code
with the package."""

import torch
from plain_shares import blocks_of, part_of

ATTENTION = ("self_attn", "attn", "attention", "self_attention")


def cut_logits(hf, tokens, hidden, blocks, head=None):
    """[pos, vocabulary], when in `blocks` no token outside `hidden` attends to one inside. `hf` has eager attention."""
    count = hf.config.get_text_config().num_attention_heads

    def change(mask):
        mask = mask.repeat(1, 1 if head is None else count, 1, 1)
        for query in set(range(len(tokens))) - set(hidden):
            mask[0, head or 0, query, list(hidden)] = True if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        return mask

    def before(module, args, kwargs):
        if kwargs.get("attention_mask") is not None:
            return args, kwargs | {"attention_mask": change(kwargs["attention_mask"])}
        (index,) = (i for i, each in enumerate(args) if torch.is_tensor(each) and each.ndim == 4)
        return (*args[:index], change(args[index]), *args[index + 1 :]), kwargs

    chosen = [part_of(blocks_of(hf)[n], ATTENTION) for n in blocks]
    handles = [module.register_forward_pre_hook(before, with_kwargs=True) for module in chosen]
    with torch.no_grad():
        logits = hf(torch.tensor([tokens]), use_cache=False).logits[0].double()
    for handle in handles:
        handle.remove()
    return logits


def distance(hf, text, other, hidden, blocks, answers=None, head=None):
    """`hidden` holds positions for each prompt, and `answers` a list of token lists for each."""

    def log_probs(side, ending=()):
        return cut_logits(hf, [*(text, other)[side], *ending], hidden[side], blocks, head).log_softmax(-1)

    if answers is None:
        p, q = (cut_logits(hf, prompt, [], [])[-1].softmax(-1) for prompt in (text, other))
        return float((q - p) @ (log_probs(1)[-1] - log_probs(0)[-1]))

    def chance(side, options):
        each = [log_probs(side, one[:-1])[-len(one) :][range(len(one)), list(one)].sum().exp() for one in options]
        return float(sum(each).log())

    return sum(sign * (chance(side, answers[1]) - chance(side, answers[0])) for side, sign in ((0, -1), (1, 1)))


def distances(hf, text, other, hidden, answers=None):
    """Cut at each block."""
    depth = len(blocks_of(hf))
    return [distance(hf, text, other, hidden, range(layer + 1, depth), answers) for layer in range(depth)]
