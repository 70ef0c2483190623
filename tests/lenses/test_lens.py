"""Lenses, their tables, attention, and trees through a lens."""

import numpy as np
import plain
import plain_heads
import pytest
import tiny
import torch
from explained import assert_explained
from pictures import assert_legible, visible_texts
from plain_heads import plain_llama  # noqa: F401
from transformers.convert_slow_tokenizer import bytes_to_unicode

import mindcraft_tl as mc
from tests.model.test_hooks import by_position

pytestmark = pytest.mark.model
HEADS = [(3, 3), (0, 1), (0, 2), (2, 0)]  # 0.1 and 0.2 have different key/value heads


@pytest.mark.parametrize("name", [name for name in tiny.ARCHITECTURES if "-" not in name])
def test_the_matrix_and_its_decoding_on_every_architecture(tiny_folder, name):
    model, hf = mc.load(tiny_folder(name), device="cpu"), tiny.plain_model(tiny_folder(name))
    lens, expected = mc.lens(model, HEADS), plain_heads.lens_matrix(hf, HEADS)
    np.testing.assert_allclose(lens.matrix, expected, atol=1e-5)
    with torch.no_grad():
        probs = hf(torch.tensor([[5, 6, 7]])).logits[0].softmax(-1).topk(2)
    table = lens.read(model, model.tokenizer.decode([5, 6, 7]), layers=-1, top=2, prepend_bos=False).to_frame()
    last = table[table["lens"] == "logit lens"]
    assert last["token_id"].tolist() == probs.indices.flatten().tolist()
    np.testing.assert_allclose(last["probability"], probs.values.flatten(), atol=1e-5)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_all_heads_and_low_rank_on_both_classes(load_tiny, tiny_folder, name):
    lens = mc.lens(load_tiny(name), "all")
    expected = plain_heads.lens_matrix(tiny.plain_model(tiny_folder(name)), np.ndindex(4, 4))
    np.testing.assert_allclose(lens.matrix, expected, atol=1e-5)
    u, s, vt = np.linalg.svd(expected)
    np.testing.assert_allclose(lens.low_rank(5).matrix, u[:, :5] @ np.diag(s[:5]) @ vt[:5], atol=1e-4)
    np.testing.assert_allclose(lens.low_rank(48).matrix, expected, atol=1e-5)
    np.testing.assert_allclose(lens.to_frame()["singular_value"], s, atol=1e-5)
    assert (lens.rank, lens.low_rank(5).low_rank(9).rank) == (None, 5) and not lens.matrix.requires_grad


def test_the_five_lenses_of_a_search(gpt2):
    scores = mc.HeadScores.load(plain_heads.GPT2_SCORES)
    lenses = scores.lenses(gpt2, 5)
    assert list(lenses) == ["raw", "concept", "token", "all", "random"] and lenses["raw"] is None
    assert [list(lenses[kind].heads) for kind in scores.kinds] == [scores.top(kind, 5) for kind in scores.kinds]
    assert (len(lenses["all"].heads), len(lenses["random"].heads), len(scores.top("token"))) == (144, 5, 11)
    assert_legible(lenses["concept"].plot())


def test_tables_and_decoding_against_plain_transformers(model, llama_hf):
    lens, states = mc.lens(model, HEADS), plain_heads.states(llama_hf, "a $kite$")
    seen = torch.tensor(states @ plain_heads.lens_matrix(llama_hf, HEADS)).float()
    with torch.no_grad():
        expected = llama_hf.lm_head(llama_hf.model.norm(seen)).softmax(-1).topk(3)
    table = lens.read(model, "a $kite$", top=3)
    rows = table.to_frame().query("lens != 'logit lens'")
    assert rows["token_id"].tolist() == expected.indices[:, 1:].flatten().tolist()
    np.testing.assert_allclose(rows["probability"], expected.values[:, 1:].flatten(), atol=1e-5)
    cell = rows.query("layer == 2 and position == 4")
    pieces = model.tokenizer.convert_ids_to_tokens(expected.indices[2, 4].tolist())
    raw = {piece: bytes([byte]) for byte, piece in bytes_to_unicode().items()}
    assert table.tokens[4] == "k"
    assert cell["token"].tolist() == [raw[piece].decode(errors="backslashreplace") for piece in pieces]
    assert lens.decode(model, torch.tensor(states[2, 4]), 3)["token"].tolist() == cell["token"].tolist()
    hooked = lens.read(model, "a $kite$", top=3, fwd_hooks=[("blocks.1.hook_resid_pre", by_position)])
    moved = (hooked.to_frame()["probability"] - table.to_frame()["probability"]).abs()
    same = (moved < 1e-5).groupby(table.to_frame()["layer"]).all()
    assert hooked.run.hooked and same.tolist() == [True, False, False, False]


@pytest.mark.filterwarnings("ignore:No installed font")
@pytest.mark.parametrize("text", ["$$", "The harpsichord costs $5 or $6, " * 3])
def test_the_table_is_legible(gpt2, text):
    table = mc.lens(gpt2, [(7, 7), (8, 6)]).read(gpt2, text, layers=[3, 7])
    assert_legible(figure := table.plot())
    last = table.to_frame().query("rank == 0").iloc[-1]
    assert figure.axes[1].texts[-1].get_text() == last["token"].replace(" ", "␣")
    assert table.tokens[-2 if len(text) > 2 else -1] in [shown for shown, _ in visible_texts(figure)]
    assert ("the last 16 of" in repr(table)) == (len(text) > 2)


def test_a_table_spells_out_parts_of_characters_and_names_the_chat_template(model):
    lens = mc.lens(model, HEADS)
    table = lens.read(model, "猫é", top=100, chat=True)
    tokens = table.to_frame()["token"]
    assert table.tokens[2:7] == ("猫(1/3)", "猫(2/3)", "猫(3/3)", "é(1/2)", "é(2/2)") and tokens.str.match(r"\\x").any()
    decoded = lens.decode(model, torch.ones(48), 100)
    assert "�" not in "".join([repr(table), *tokens, *decoded["token"]])
    assert "chat template" in repr(table) and "chat template" not in repr(lens.read(model, "猫é"))
    assert_explained(table)
    assert_explained(lens, decoded)


def test_attention_shows_the_chosen_heads(model, llama_hf):
    view = mc.head_attention(model, "a<é", [(2, 3), (0, 1), (2, 0)])
    with torch.no_grad():
        patterns = llama_hf(model.to_tokens("a<é"), output_attentions=True).attentions
    np.testing.assert_allclose(view.patterns, [patterns[2][0, 3], patterns[0][0, 1], patterns[2][0, 0]], atol=1e-4)
    assert (view.tokens, view.names) == (["<s>", "a", "<", "é(1/2)", "é(2/2)"], ["2.3", "0.1", "2.0"])


@pytest.mark.parametrize(("at", "tail"), [("word", ""), ("end", " flew")])
def test_a_tree_through_a_lens(model, llama_hf, at, tail):
    lenses, unrelated = {"raw": None, "some": mc.lens(model, HEADS)}, ["jam", "kit", "door", "up", "wax"]
    tree = mc.lens_tree(model, "a kite, my kite flew", "kite/kit kite/big", lenses, at=at, tau=0.5, unrelated=unrelated)
    words = {w: plain_heads.states(llama_hf, f"a {w}, my {w}{tail}")[:, -1] for w in ["kite", "big", *unrelated]}
    for name, matrix in (("raw", np.eye(48)), ("some", plain_heads.lens_matrix(llama_hf, HEADS))):
        for row, other in enumerate(["kit", "big"]):
            centre = np.mean([words[word] for word in unrelated if word != other], axis=0)
            expected = plain.raw_scores((words["kite"] - centre) @ matrix, (words[other] - centre) @ matrix)
            np.testing.assert_allclose(tree.scores[name][row], expected, atol=1e-4)
            assert tree.branch_layers[name][f"kite/{other}"] == plain.first_below(expected, 0.5)
    assert tree.to_frame().iloc[-1]["mean_score"] == pytest.approx(np.mean(expected), abs=1e-4)
    assert_legible(figure := tree.plot())
    np.testing.assert_allclose(figure.axes[1].lines[1].get_ydata(), expected, atol=1e-4)
    assert_explained(tree)
    assert repr(tree).count("kite/big") == 2


def test_conversations(model, llama_hf):
    def chat(word):
        return [{"role": "system", "content": "Hi"}, {"role": "user", "content": f"a {word} flew"}]

    lens, typed, unrelated = mc.lens(model, HEADS), "<s>[Hi][a kite flew]>", ["jam", "door", "up", "wax"]
    assert lens.read(model, chat("kite")).to_frame().equals(lens.read(model, typed).to_frame())
    shown = [mc.head_attention(model, each, HEADS)._repr_html_() for each in (chat("kite"), chat("kite"), chat("kit"))]
    assert len(shown[0]) == len(shown[1]) > len(shown[2])
    for at, tail in (("word", ""), ("end", " flew]>")):
        tree = mc.lens_tree(model, chat("kite"), "kite/big", {"raw": None}, at=at, unrelated=unrelated)
        words = [plain_heads.states(llama_hf, f"[Hi][a {word}{tail}")[:, -1] for word in ["kite", "big", *unrelated]]
        expected = plain.raw_scores(*(words[:2] - np.mean(words[2:], axis=0)))
        np.testing.assert_allclose(tree.scores["raw"][0], expected, atol=1e-4)
        assert "kite/big" in repr(tree) and "chat template" in tree.notes[0]


def revised(folder, part):
    hf = tiny.plain_model(folder)
    for block in hf.model.layers:
        block.get_submodule(part).weight.data *= 1.05
    return mc.load(hf)


def test_a_lens_is_refused_where_its_heads_have_other_weights(tiny_folder):
    folder, question = tiny_folder("llama"), ("cats", "cat", "oxen", "ox")
    lens, tuned = mc.lens(mc.load(folder), HEADS).low_rank(9), revised(folder, "self_attn.o_proj")
    for call in (
        lambda each: each.read(tuned, "a kite"),
        lambda each: each.decode(tuned, torch.ones(48)),
        lambda each: mc.concept_tree(tuned, "a kite", "kite/kit", mc.Method("lens", "hook_resid_post", basis=each)),
        lambda each: mc.lens_tree(tuned, "a kite", "kite/kit", each),
        lambda each: mc.analogies(tuned, [question], each, controls=0),
        lambda each: mc.analogy(tuned, "cats - cat + ox", ["oxen"], each),
    ):
        with pytest.raises(ValueError, match=r"weights differ.* lens\.transfer\(\)"):
            call(lens)
        call(lens.transfer())
    assert lens.transfer().matrix.equal(lens.matrix) and lens.provenance.model in lens.transfer().name
    with pytest.raises(ValueError, match="weights differ"):
        lens.check(tuned.to(torch.float16))
    folded = mc.load(folder)
    folded.enable_compatibility_mode(disable_warnings=True)
    for same in (mc.load(folder, "bfloat16"), mc.load(folder, "float16"), revised(folder, "mlp.up_proj"), folded):
        lens.check(same)


def test_heads_that_were_scored_on_other_weights_are_refused(tiny_folder, tmp_path):
    folder = tiny_folder("llama")
    mc.find_heads(mc.load(folder), n_token=2, n_concept=2, entities=["ab", "cd"]).save(tmp_path / "scores")
    top, tuned = mc.HeadScores.load(tmp_path / "scores").top("token", 3), revised(folder, "mlp.up_proj")
    for call in (mc.lens, lambda model, heads: mc.patch_heads(model, [] + heads[:2] + heads[2:], "a kite")):
        with pytest.raises(ValueError, match=r"weights differ.* pass list\(heads\)"):
            call(tuned, top)
        call(tuned, list(top))
        call(mc.load(folder, "float16"), top)


def test_bad_input(model, gpt2):
    lens = mc.lens(model, torch.tensor(HEADS))
    for call, error, message in [
        (lambda: mc.lens(model, [(0, 4)]), ValueError, r"no head \(0, 4\): head=4 is out of range"),
        (lambda: mc.lens(model, [(-1, 0)]), ValueError, "layer=-1 is out of range"),
        (lambda: mc.lens(model, [(1, 1), (1, 1)]), ValueError, "repeated"),
        (lambda: mc.lens(model, []), ValueError, "No heads"),
        (lambda: mc.lens(model, (1, 2)), TypeError, "list of"),
        (lambda: mc.lens(model, [5.1]), TypeError, "5.1 is neither"),
        (lambda: mc.lens(model, "concept"), TypeError, "list of"),
        (lambda: lens.low_rank(49), ValueError, "from 1 to 48"),
        (lambda: lens.read(gpt2, "a text"), ValueError, "another shape"),
        (lambda: lens.read(model, "abc", positions=[4]), ValueError, "positions=4 is out of range"),
        (lambda: lens.read(model, "abc", top=0), ValueError, "top=0"),
        (lambda: lens.decode(model, torch.ones(2, 3, 48)), ValueError, r"\[pos, 48\]"),
        (lambda: lens.decode(model, torch.ones(47)), ValueError, r"\[pos, 48\]"),
        (lambda: mc.head_attention(model, "a" * 255, HEADS), ValueError, "shorter text"),
        (lambda: mc.lens_tree(model, "a kite", "Kite/kit", lens), ValueError, "Did you mean 'kite'"),
        (lambda: mc.lens_tree(model, "a kite", "kite/kit", lens, at="last"), ValueError, "'word', 'end'"),
        (lambda: mc.lens_tree(model, "a kite", "kite/kit", lens, unrelated=["up"]), ValueError, "Too few unrelated"),
        (lambda: mc.lens_tree(model, "a kite", "kite/kit", {"a": lens.matrix}), TypeError, "Lens or None"),
    ]:
        with pytest.raises(error, match=message):
            call()
