"""Trees, flows, checks and heads on a tiny random model of each family, against plain `transformers`.

The suite runs a few that differ in kind. `EVERY_FAMILY=1` runs them all.
"""

import os
from types import SimpleNamespace

import numpy as np
import plain
import plain_heads
import plain_shares
import pytest
import tiny
import torch

import mindcraft_tl as mc
from mindcraft_tl.model.anatomy import attention_layers
from mindcraft_tl.model.read import read_attention
from mindcraft_tl.model.setup import Setup
from tests.flow.test_shares import check as check_flow

pytestmark = pytest.mark.model
EVERY = [*tiny.ARCHITECTURES, *tiny.HYBRIDS, *tiny.FAMILIES, *tiny.RARER]
DISTINCT = [
    "granite",  # multipliers on the stream and the logits, and hooks of the Bridge's own
    "opt",  # more such hooks, and attention that is left to `transformers`
    "gpt-oss",  # sinks, a sliding window and experts
]
TEXT, PAIRS = "An old hen ran by", "old/shy hen/goose"
HEADS = [(0, 1), (2, 0), (2, 3), (3, 2)]
CLEAN, CORRUPT = torch.randint(2, 258, (2, 1, 11), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=EVERY if os.environ.get("EVERY_FAMILY") else DISTINCT)
def family(request, tiny_folder):
    if tiny.HAS_HOOKED and request.param in tiny.NEED_VERSION_4:
        pytest.skip("refused before TransformerLens 4")
    model = mc.load(tiny_folder(request.param), device="cpu")
    tree = mc.concept_tree(model, TEXT, PAIRS, "stable")
    return SimpleNamespace(name=request.param, model=model, hf=tiny.plain_model(tiny_folder(request.param)), tree=tree)


@pytest.fixture
def with_heads(family):
    if len(attention_layers(family.model)) < 4:
        for call in (mc.lens, mc.ablate_heads):
            with pytest.raises(ValueError, match="attention in every layer"):
                call(family.model, [(1, 0)])
        pytest.skip("refused, as some layers have no attention")
    return family.model, family.hf


def run(hf, tokens, layer=None, stream=None):
    """The last logits and [layer, pos, d_model], with `stream` put after `layer`."""
    logits, seen = plain_shares.run(hf, tokens, (("stream", layer), lambda _: stream))
    return logits[-1], torch.stack([seen["stream", n] for n in range(4)])


def test_trees(family):
    tree, hf = family.tree, family.hf
    original, *others = (plain.values(hf, tokens) for tokens in tree.tokens)
    bases = plain.bases(plain.value_matrices(hf))
    expected = [plain.paper_scores(original, other, bases, k=48) for other in others]
    np.testing.assert_allclose(tree.scores[:, tree.attention_layers], expected, atol=1e-4)
    assert not tree.run.hooked and not mc.concept_tree(family.model, TEXT, PAIRS).run.hooked


def test_a_tree_of_the_stream(family):
    tree = mc.concept_tree(family.model, TEXT, PAIRS, mc.Method("stream", "hook_resid_post"))
    original, *others = (run(family.hf, each)[1][:, -1].numpy() for each in tree.tokens)
    np.testing.assert_allclose(tree.scores, [plain.raw_scores(original, other) for other in others], atol=1e-4)


def test_causal_trees(family):
    tree = mc.concept_tree(family.model, TEXT, "hen/goose", "causal", answers=("a", "x"))
    (own, ours), (theirs, streams) = (run(family.hf, each) for each in tree.tokens)
    patched = [run(family.hf, tree.tokens[0], n, torch.cat([ours[n, :-1], streams[n, -1:]]))[0] for n in range(4)]
    a, b = tiny.tokenizer().encode("ax", add_special_tokens=False)
    base, full, *metrics = (float(logits[b] - logits[a]) for logits in (own, theirs, *patched))
    np.testing.assert_allclose(1 - tree.scores[0], (np.array(metrics) - base) / (full - base), atol=3e-3, rtol=1e-2)


def test_flows(family, monkeypatch):
    if family.name == "granite4":  # the Bridge has no hook on the sum of its shared MLP and its experts
        monkeypatch.setattr(plain_shares, "MLPS", ())
    if family.name == "gemma4":
        with pytest.raises(ValueError, match="gemma4"):
            mc.concept_flow(family.model, TEXT, "hen/goose")
    else:
        check_flow(family.model, family.hf, "An| ox/ hen| ran|?")


def test_causal_check(family):
    found, (text, other) = mc.causal_check(family.model, family.tree), family.tree.tokens[:2]
    (own, ours), (theirs, streams) = (run(family.hf, each) for each in (text, other))
    patched = [run(family.hf, text, n, torch.cat([ours[n, :-1], streams[n, -1:]]))[0] for n in range(3)]
    p, q = own.log_softmax(-1), theirs.log_softmax(-1)
    assert float(found.output_kl[0]) == pytest.approx(float(q.exp() @ (q - p)), rel=1e-2)
    whole, *moved = (float((q.exp() - p.exp()) @ (logits - own)) for logits in (theirs, *patched))
    np.testing.assert_allclose(found.carried[0], [0, *(each / whole for each in moved)], atol=5e-3, rtol=1e-2)


def test_stability_and_controls(family):
    model, tree = family.model, family.tree
    assert not mc.stability(model, tree, prefixes=["So. "]).skipped
    controls = mc.controls(model, tree, n_bases=2, replacements=dict.fromkeys(tree.pairs, ["red", "tall"]))
    assert list(controls.percentiles) == list(tree.pairs)


def test_scan(with_heads):
    model, hf = with_heads
    base, patched = plain_heads.patched(hf, CLEAN, CORRUPT, torch.tensor([40]), -2, -1)
    found = mc.scan_heads(model, CLEAN, CORRUPT, torch.tensor([40]), metric="logprob")
    np.testing.assert_allclose(found, (patched - base).reshape(4, 4), atol=2e-5)
    assert found.abs().max() > 2e-4


def editing(targets, values):
    def edit(at, z):
        for head in (head for layer, head in HEADS if layer == at):
            z[:, targets, head] = values[at, head]

    return edit


@torch.no_grad()
def test_interventions(with_heads):
    model, hf = with_heads
    z = plain_heads.run(hf, CLEAN)[1][:, 0]
    ablation, patch = mc.ablate_heads(model, HEADS, CLEAN, mean="overall"), mc.patch_heads(model, HEADS, CLEAN, 3, 5)
    for hooks, edit in ((ablation, editing(slice(1, None), z[:, 1:].mean(1))), (patch, editing(5, z[:, 3]))):
        found = model.run_with_hooks(CORRUPT, fwd_hooks=hooks, use_cache=False).log_softmax(-1)
        np.testing.assert_allclose(found, plain_heads.run(hf, CORRUPT, edit)[0], atol=1e-4)
    assert not mc.concept_tree(model, TEXT, PAIRS, fwd_hooks=ablation).scores.isnan().any()


def test_attention(with_heads):
    model, hf = with_heads
    with torch.no_grad():
        expected = torch.cat(hf(CLEAN, output_attentions=True, use_cache=False).attentions)
    np.testing.assert_allclose(read_attention(Setup(model), tuple(CLEAN[0].tolist()), range(4)), expected, atol=1e-4)


def test_lenses(with_heads):
    model, hf = with_heads
    lens = mc.lens(model, HEADS)
    np.testing.assert_allclose(lens.matrix, plain_heads.lens_matrix(hf, HEADS), atol=1e-5)
    if not hasattr(model, "ln_final"):
        with pytest.raises(ValueError, match="no final norm"):
            lens.read(model, TEXT)
        return
    table = lens.read(model, TEXT, layers=-1, positions=-1, top=3, prepend_bos=False).to_frame()
    tokens = tiny.tokenizer().encode(TEXT, add_special_tokens=False)
    logits, streams = run(hf, tokens)
    expected = torch.stack([logits, run(hf, tokens, 3, streams[3] @ lens.matrix)[0]]).softmax(-1).topk(3)
    assert table["token_id"].tolist() == expected.indices.flatten().tolist()
    np.testing.assert_allclose(table["probability"], expected.values.flatten(), rtol=1e-3)
