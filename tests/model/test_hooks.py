import numpy as np
import plain
import pytest
import torch

import mindcraft_tl as mc
from mindcraft_tl.model.hooks import modules_of

pytestmark = pytest.mark.model
TEXT, PAIRS = "The old pilot flew north, and she", ["old/very young", "north/south", "pilot/goose"]


def by_position(resid, hook):
    resid = resid.clone()
    resid[0, 5] = 0
    resid[:, -2] *= 3
    return resid


def in_place(activation, hook):
    activation[:, :, 1] = 0


def by_batch_mean(resid, hook):
    return resid - resid.mean((0, 1)) / 2


HOOKS = {
    "position": ("blocks.1.hook_resid_pre", by_position),
    "head": ("blocks.0.attn.hook_z", in_place),
    "last value": ("blocks.3.attn.hook_v", in_place),
    "mean": ("blocks.1.hook_resid_post", by_batch_mean),
    "filter": (lambda name: name.endswith("hook_z"), in_place),
}


def expected_scores(model, tokens, hooks):
    def values(prompt):
        seen = []
        readers = [
            (f"blocks.{n}.attn.hook_v", lambda v, hook: seen.append(v[0, -1].flatten().numpy())) for n in range(4)
        ]
        with torch.no_grad():
            model.run_with_hooks(torch.tensor([prompt]), fwd_hooks=[*hooks, *readers])
        return seen

    return [plain.raw_scores(values(tokens[0]), values(other)) for other in tokens[1:]]


def state(model):
    modules = [(m.training, list(m._forward_hooks), "forward" in vars(m)) for m in modules_of(model)]
    return modules, [(name, t.data_ptr()) for name, t in model.named_buffers()], model.tokenizer.padding_side


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("attached", [False, True])
def test_hooks_act_as_in_run_with_hooks(model, name, attached):
    bare = mc.concept_tree(model, TEXT, PAIRS, method="raw")
    expected = expected_scores(model, bare.tokens, [HOOKS[name]])
    assert not np.allclose(bare.scores, expected, atol=1e-4)
    if attached:
        model.add_hook(*HOOKS[name])
    before = state(model)
    tree = mc.concept_tree(model, TEXT, PAIRS, method="raw", fwd_hooks=[] if attached else [HOOKS[name]])
    np.testing.assert_allclose(tree.scores, expected, atol=1e-5)
    assert tree.run.hooked and state(model) == before


def test_a_plain_pytorch_hook_sees_one_prompt_at_a_time(model):
    shapes = []
    model.blocks[0].mlp.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape[:2]))
    tree = mc.concept_tree(model, TEXT, PAIRS)
    assert shapes == [(1, len(tokens)) for tokens in tree.tokens]


def test_the_model_is_left_as_found_after_an_error(model):
    def fail(activation, hook):
        raise RuntimeError("from the hook")

    model(TEXT)  # a Bridge on 3.9 installs hooks of its own in its first pass
    model.add_hook("blocks.2.attn.hook_v", in_place)
    model.train()
    before = state(model)
    with pytest.raises(RuntimeError, match="from the hook"):
        mc.concept_tree(model, TEXT, PAIRS, fwd_hooks=[("blocks.2.attn.hook_v", fail)])
    assert state(model) == before


def test_training_mode_and_left_padding_change_nothing(load_tiny):
    model = load_tiny("gpt2")  # has dropout
    model.eval()
    text = f"</s></s> {TEXT}"  # begins with what looks like padding
    expected = mc.concept_tree(model, text, PAIRS, prepend_bos=False).scores
    model.train()
    model.tokenizer.padding_side = "left"
    before = state(model)
    tree = mc.concept_tree(model, text, PAIRS, prepend_bos=False)
    assert tree.scores.equal(expected) and not tree.scores.requires_grad and state(model) == before


def test_ablated_values_do_not_count_as_separated(model):
    tree = mc.concept_tree(model, TEXT, PAIRS, fwd_hooks=[("blocks.2.attn.hook_v", lambda v, hook: v * 0)])
    assert (tree.scores[:, 2] == 1).all() and (tree.head_scores[:, 2] == 1).all()


@pytest.mark.parametrize(
    ("hooks", "error", "message"),
    [
        ([("blocks.9.attn.hook_z", in_place)], ValueError, "no hook named"),
        ([(lambda name: False, in_place)], ValueError, "matches no hook"),
        (("blocks.0.attn.hook_z", 3), TypeError, "list of"),
        ([("blocks.0.hook_resid_post", lambda x, hook: x * torch.nan)], ValueError, "NaN"),
        ([("blocks.0.attn.hook_result", in_place)], ValueError, "use_attn_result"),
    ],
)
def test_bad_hooks(model, hooks, error, message):
    with pytest.raises(error, match=message):
        mc.concept_tree(model, TEXT, PAIRS, fwd_hooks=hooks)
