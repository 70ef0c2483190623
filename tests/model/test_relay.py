"""Cuts under the user's hooks share passes, and give what one pass for each would."""

from unittest.mock import patch

import pytest
import torch

import mindcraft_tl as mc
from mindcraft_tl.model.cut import cut
from mindcraft_tl.model.setup import Setup

pytestmark = pytest.mark.model
PROMPTS = [(0, 70, word, 80, 90) for word in (71, 72, 73)] + [(0, 70, 74, 75, 80, 90)]
HIDDEN = [[2], [2], [2], [2, 3]]
EARLY, LATE = "blocks.1.hook_resid_post", "blocks.2.hook_mlp_out"


def first_row(resid, hook):
    assert len(resid) == 1
    resid[0, 1] = 0
    resid[0, -2] *= 3


def less_the_mean(resid, hook):
    return resid - resid.mean((0, 1)) / 2


def passing_a_note(model):
    note = {}
    return [(EARLY, lambda x, hook: note.update(x=x.clone())), (LATE, lambda x, hook: x + note["x"])]


def steering_if(model):
    """Only one prompt sets the flag, so a look at the first or the last row would miss it."""
    note = {}
    wanted = model.W_E[72]

    def look(x, hook):
        note["on"] = bool((x[0] == wanted).all(-1).any())

    return [("hook_embed", look), (LATE, lambda x, hook: -x if note["on"] else x)]


HOOKS = {  # with whether their rows share passes
    "first row": (lambda model: [(EARLY, first_row)], True),
    "every block": (lambda model: [(lambda name: name.endswith("hook_resid_post"), less_the_mean)], True),
    "pattern": (lambda model: [("blocks.2.attn.hook_pattern", lambda p, hook: p * p[0, 1:2])], True),
    "a note for a batch": (passing_a_note, True),
    "ablation": (lambda model: mc.ablate_heads(model, [(1, 0), (3, 2)]), True),
    "patching": (lambda model: mc.patch_heads(model, [(2, 1)], "A source"), True),
    "a note for one prompt": (steering_if, False),
    "scores": (lambda model: [("blocks.2.attn.hook_attn_scores", lambda s, hook: s * 2)], None),
}


def logits(setup):
    with patch.object(setup.model, "forward", wraps=setup.model.forward) as passes:
        return cut(setup, PROMPTS, HIDDEN, range(4)).logits(), passes.call_count


def alone(model, hooks):
    setup = Setup(model, fwd_hooks=hooks)
    setup.relay_modes.clear()
    return logits(setup)[0]


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("attached", [False, True])
def test_shared_passes_give_what_single_ones_do(model, name, attached):
    make, shared = HOOKS[name]
    hooks = make(model)
    expected = alone(model, hooks)
    assert not torch.allclose(expected, cut(Setup(model), PROMPTS, HIDDEN, range(4)).logits(), atol=1e-3)
    for hook in hooks if attached else ():
        model.add_hook(*hook)
    found, passes = logits(Setup(model, fwd_hooks=[] if attached else hooks))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert shared is None or (passes < 8) == shared


@pytest.mark.parametrize("name", ["gpt2", "neox", "gemma2-window", "bloom", "gptj", "opt", "falcon", "gemma4", "olmoe"])
def test_across_families(name, tiny_folder):
    model, hooks = mc.load(tiny_folder(name), device="cpu"), [(EARLY, first_row)]
    torch.testing.assert_close(logits(Setup(model, fwd_hooks=hooks))[0], alone(model, hooks), atol=1e-4, rtol=1e-4)


def test_a_hook_on_the_logits(tiny_folder):
    model, hooks = mc.load(tiny_folder("llama"), device="cpu"), [("unembed.hook_out", less_the_mean)]
    torch.testing.assert_close(logits(Setup(model, fwd_hooks=hooks))[0], alone(model, hooks), atol=1e-4, rtol=1e-4)


def test_an_error_of_the_hook_reaches_the_user(model):
    def fails_on_the_longest(resid, hook):
        if resid.shape[1] == 6:
            raise KeyError("from the hook")

    with pytest.raises(KeyError, match="from the hook"):
        logits(Setup(model, fwd_hooks=[(EARLY, fails_on_the_longest)]))
    assert not Setup(model).hooked
