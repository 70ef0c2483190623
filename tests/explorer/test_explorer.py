"""The explorer, given submissions as its page sends them. test_browser.py drives the page."""

import base64
import html
import io
import re
import warnings
from collections import Counter
from functools import partial

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_hex, to_rgb
from matplotlib.image import imread

import mindcraft_tl as mc
from mindcraft_tl.base.pairs import check_answers
from mindcraft_tl.base.progress import progress_bar
from mindcraft_tl.explorer import bench
from mindcraft_tl.explorer.panels import as_typed, from_typed, key_of
from mindcraft_tl.model.read import read_heads
from mindcraft_tl.model.setup import Setup

TEXT, PAIRS = "An old pilot flew to Rome now", "old/new pilot/goose Rome/Oslo"
LAYER_2 = [(2, head) for head in range(4)]
PANELS = ("tree", "branch", "flow", "attention", "closing")


def submit(explorer, action, *, text=TEXT, pair=None, **content):
    """Returns the error that is shown."""
    turns = [{"role": "user", "content": text}] if isinstance(text, str) else text
    if pair is not None:
        content["pair"] = pair and key_of(mc.Swap(*pair.split("/")))
    explorer._handle_custom_msg({"id": "1", "action": action, "turns": turns, **content}, [])
    return explorer._reply["error"]


def screen(explorer):
    return "".join(getattr(explorer, f"_{panel}") for panel in PANELS)


def found(pattern, markup):
    return [html.unescape(each) for each in re.findall(pattern, markup, re.S)]


def assert_code_gives_the_screen(explorer, **variables):
    """Runs the code on screen, and compares what it makes with the numbers in the panels."""
    (code,) = found('mc-code">(.*?)</pre>', screen(explorer))
    assert not re.search(r"mindcraft_tl\.|\._", code) and set(re.findall(r"\bmc\.(\w+)", code)) <= set(mc.__all__)
    exec(code, variables)
    tree = variables["tree"]
    assert tree.to_dict() == explorer.tree.to_dict()
    drawn = re.findall('data-pair="(.*?)" data-layer="(.*?)"', explorer._tree)
    assert {html.unescape(pair): eval(layer) for pair, layer in drawn} == tree.branch_layers
    assert found('mc-summary">(.*?)</p>', screen(explorer)) == [variables["summary"]]
    curve = found(r"<title>layer \d+: (.*?)<", explorer._branch)
    assert list(map(float, curve)) == pytest.approx(variables["scores"].tolist(), abs=1e-4)

    assert ("verdicts" in variables, "flow" in variables, "attention" in variables) == tuple(
        mark in screen(explorer) for mark in ('"mc-verdict"', '"mc-flow"', '"mc-pattern"')
    )
    if "verdicts" in variables:
        assert found(r'"mc-verdict">.*?</bdi>, [\w ]+: (.*?)</p>', explorer._tree) == [
            *variables["verdicts"].reasons.values()
        ]
    if "flow" in variables:
        flow = variables["flow"]
        assert flow.to_dict() == explorer.flow.to_dict()
        shares = list(map(float, found(r'title="layer \d+: (.*?)"', explorer._flow)))
        assert shares[-8:] == pytest.approx(flow.shares[-2:].flatten().tolist(), abs=1e-3)
        (carriers,) = re.findall("mc-carriers.*?>layer<", explorer._flow, re.S)
        for layer, head, share in re.findall(r'data-layer="(\d)" data-head="(\d)" title=".*?: (.*?)"', carriers):
            assert float(share) == pytest.approx(float(flow.heads[int(layer), int(head)]), abs=1e-3)
    if "attention" in variables:
        (name,) = found("Attention of head (.*?)<", explorer._attention)
        pictures = found('<image .*? href="data:image/png;base64,(.*?)"', explorer._attention)
        for view, picture in zip(variables["attention"], pictures, strict=True):
            opacity = torch.from_numpy(imread(io.BytesIO(base64.b64decode(picture)))[..., 3])
            torch.testing.assert_close(opacity**2, view.patterns[view.names.index(name)], atol=5e-3, rtol=0)
    return variables


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return mc.load(tiny_folder("llama"), device="cpu")


@pytest.fixture
def explorer(llama):
    return mc.explore(llama, TEXT, PAIRS)


@pytest.fixture
def runs(monkeypatch):
    """How often each kind of work is done."""
    counts = Counter()

    def counted(name, work, *arguments, **options):
        counts[name] += 1
        return work(*arguments, **options)

    for name in ("concept_tree", "concept_flow", "verdicts", "head_attention"):
        monkeypatch.setattr(bench, name, partial(counted, name, getattr(bench, name)))
    return counts


def open_everything(explorer, pair):
    assert not submit(explorer, "select", pair=pair) + submit(explorer, "flow", pair=pair)
    assert not submit(explorer, "head", pair=pair, layer="2", head="1") + submit(explorer, "verdicts")


def test_each_method_keeps_its_settings_and_needs_no_model(explorer, llama, runs):
    seen = []
    for method, settings in [("paper", {"k": "3"}), ("paper", {"tau": "0.2"}), ("raw", {}), ("paper", {})]:
        assert not submit(explorer, "score", method=method, **settings)
        seen.append((explorer.tree.method, explorer.tree.scoring.k, explorer.tree.tau))
        assert_code_gives_the_screen(explorer, model=llama)
    assert seen[1:] == [("paper", 3, 0.2), ("raw", None, 0.99), ("paper", 3, 0.2)] and not runs


@pytest.mark.model
@pytest.mark.parametrize("hooks", [[], [("blocks.0.attn.hook_z", lambda z, hook: z * 0)]], ids=["plain", "hooked"])
def test_the_code_gives_all_that_is_on_screen(model, hooks):
    text = "An old cat"
    explorer = mc.explore(model, text, "old/new", "causal", fwd_hooks=hooks, answers=(" a", " b"), prepend_bos=False)
    assert not submit(explorer, "add", text=text, typed="An/The")
    assert not submit(explorer, "answers", pair="old/new", answers=[" c", " d | e", True])
    assert explorer.tree.answers == ((" c", mc.Foil([" d", " e"])), (" a", " b"))
    assert explorer._controls["answers"] == (" a", " b", False)
    open_everything(explorer, "old/new")
    made = assert_code_gives_the_screen(explorer, model=model, fwd_hooks=hooks)
    assert made["flow"].effect == pytest.approx(explorer.tree.effects["old/new"], abs=1e-3)
    expected = read_heads(Setup(model, fwd_hooks=hooks), explorer.tree.tokens[1], LAYER_2)
    torch.testing.assert_close(made["attention"][1].patterns, expected)
    assert not any(point.fwd_hooks for point in model.hook_dict.values())


def test_read_with_its_heads_and_the_components_at_each_word(llama):
    explorer = mc.explore(llama, "An old cat", "old/new An/The", "causal", answers=(" a", mc.Foil([" b", " c"])))
    assert not submit(explorer, "score", method="read")
    assert "no later" in submit(explorer, "add", text="An old cat", typed="cat/dog")
    for action, more in [("flow", {}), ("flow", {"words": True}), ("readers", {})]:
        assert not submit(explorer, action, pair="old/new", **more)
    made = assert_code_gives_the_screen(explorer, model=llama)
    flow, page = made["flow"], explorer._flow
    assert made["tree"].method == "read" and found('mc-readers">(.*?)</p>', page) == [made["readers"].summary()]
    cells = re.findall(r'title="head (\d)\.(\d): (.*?)"', re.search("mc-word-heads.*?>layer<", page, re.S)[0])
    for (layer, head, share), shares in zip(cells[-8:], flow.word_heads[-2:].flatten(0, 1), strict=True):
        assert int(head) == shares.abs().argmax() and float(share) == pytest.approx(
            float(shares[int(head)]), abs=1e-3
        ), layer
    assert found(">foil</span> <bdi>(.*?)<", page) == ["␣b or ␣c"] * 2 and "first choice: no" in page


def test_a_share_has_the_colour_that_it_has_in_the_figure(explorer):
    submit(explorer, "flow", pair="old/new")
    image = next(image for axes in explorer.flow.plot().axes for image in axes.images)
    drawn = [to_hex(colour) for colour in image.to_rgba(image.get_array())[-1]]
    assert found(r'title="layer \d+: [^"]*" style="background: (.*?)"', explorer._flow)[-4:] == drawn
    red, _, blue = to_rgb(drawn[-1])  # the last token after the last block holds the whole effect
    assert red > 2 * blue


ANSWER = st.lists(st.text(" |\\n\na", min_size=1, max_size=4), min_size=1, max_size=3)


@given(ANSWER, ANSWER, st.booleans())
def test_answers_read_back_from_their_boxes(first, second, foil):
    second = [f"b{each}" for each in second]
    answers = check_answers((first, mc.Foil(second) if foil else second))
    assert from_typed(*as_typed(answers)) == answers and "\n" not in "".join(as_typed(answers)[:2])


def test_a_method_of_ones_own_stays_in_the_menu(llama):
    method = mc.Method("near", site="hook_mlp_out", at="word", score=lambda a, b: -(a - b).norm(dim=-1), tau=-30)
    explorer = mc.explore(llama, TEXT, PAIRS, method)
    assert explorer._controls["methods"] == ["paper", "raw", "stable", "read", "causal", "near"]
    slider = explorer._controls["tau"]
    assert slider["min"] <= explorer.tree.scores.min() and explorer.tree.scores.max() <= slider["max"]
    assert not submit(explorer, "score", method="stable") + submit(explorer, "score", method="near", tau="−4")
    assert not submit(explorer, "add", typed="flew/swam")
    assert (explorer.tree.scoring.site, explorer.tree.tau) == ("hook_mlp_out", -4)
    assert_code_gives_the_screen(explorer, model=llama, method=method)


def test_work_is_not_done_twice(explorer, runs):
    open_everything(explorer, "pilot/goose")
    for method, tau in [("causal", "0.5"), ("paper", "0.8"), ("causal", "0.4")]:
        submit(explorer, "score", method=method, tau=tau)
        assert explorer.verdicts is None and "mc-verdict" not in screen(explorer) and explorer.flow is not None
    submit(explorer, "score", method="paper", tau="0.9")
    assert "mc-verdict" in screen(explorer)
    submit(explorer, "add", typed="flew/swam")
    assert explorer.flow is None and "mc-pattern" not in screen(explorer)
    submit(explorer, "remove", pair="flew/swam")
    submit(explorer, "text")
    open_everything(explorer, "pilot/goose")
    assert runs == {"concept_tree": 2, "concept_flow": 1, "verdicts": 1, "head_attention": 2}


def test_nothing_outlives_its_text_or_its_model(model):
    explorer, strength = mc.explore(model, TEXT, PAIRS), [0.5]
    submit(explorer, "flow", pair="old/new")
    submit(explorer, "head", pair="old/new", layer=0, head=0)
    submit(explorer, "text", text=f"{TEXT} and")
    assert explorer.flow is None and "mc-pattern" not in screen(explorer)
    model.add_hook("blocks.0.hook_mlp_out", lambda value, hook: value * strength[0])
    for strength[0] in (0.5, -1):
        assert "have changed since" in submit(explorer, "flow", pair="Rome/Oslo")
        assert not submit(explorer, "text") and explorer.flow is None
        assert_code_gives_the_screen(explorer, model=model)


@pytest.mark.model
def test_editing(model):
    explorer = mc.explore(model, TEXT, [*PAIRS.split(), mc.Swap("to", "from", occurrence=0)], chat=True)
    assert not submit(explorer, "add", typed="flew/swam now/again[0]")
    for _ in range(2):
        assert not submit(explorer, "remove", pair="old/new", text="half ty")
    assert explorer.tree.pairs == ["pilot/goose", "Rome/Oslo", "to/from[0]", "flew/swam", "now/again[0]"]
    for text, n_pairs in [("A pilot\nflew 'x' \"y\" \\ </pre>", 2), (TEXT, 5)]:
        submit(explorer, "text", text=text)
        assert (explorer.tree.text, len(explorer.tree.pairs)) == (text, n_pairs)
        assert ("Left out" in screen(explorer)) == (n_pairs < 5)
        assert_code_gives_the_screen(explorer, model=model)


def test_a_system_prompt_comes_and_goes(llama):
    explorer = mc.explore(llama, "a user came", "user/cat", prepend_bos=False)
    first, messages = explorer.tree, [{"role": "system", "content": "Be old"}, {"role": "user", "content": "Go on"}]
    assert not submit(explorer, "add", text=messages, typed="old/new") and not explorer._reply["warnings"]
    assert explorer.tree.pairs == ["old/new"] and explorer._controls["turns"] == messages
    assert not submit(explorer, "flow", pair="old/new")
    assert_code_gives_the_screen(explorer, model=llama)
    submit(explorer, "text", text="a user came")
    assert explorer.tree.to_dict() == first.to_dict()


@pytest.mark.parametrize(
    ("action", "content", "message"),
    [
        ("add", {"typed": "Pilot/cook"}, "Did you mean 'pilot'?"),
        ("add", {"typed": "old/new"}, "in the tree already"),
        ("add", {"typed": "old"}, "malformed"),
        ("add", {"typed": " ".join(f"old/w{index}" for index in range(98))}, "at most 100 pairs"),
        ("text", {"text": ""}, "text is empty"),
        ("text", {"text": "Other words"}, "No pair's word is in this text"),
        ("text", {"text": "old " * 200}, "context window"),
        ("score", {"method": "paper", "tau": "0,9"}, "not '0,9'"),
        ("score", {"method": "causal", "tau": "nan"}, "out of range"),
        ("score", {"method": "paper", "k": "500"}, "out of range"),
        ("answers", {"pair": "", "answers": [" a", "", False]}, "is empty"),
        ("answers", {"pair": "no/more", "answers": [" a", " b", False]}, "has been removed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_error_is_shown_and_changes_nothing(explorer, action, content, message):
    before = explorer.tree, explorer._controls
    assert message in submit(explorer, action, **content) and (explorer.tree, explorer._controls) == before
    assert not submit(explorer, "add", typed="flew/swam") and explorer.tree.pairs == [*PAIRS.split(), "flew/swam"]


def test_the_last_pair_stays(llama):
    explorer = mc.explore(llama, TEXT, "old/new")
    assert "only pair" in submit(explorer, "remove", pair="old/new") and explorer.tree.pairs == ["old/new"]


def test_progress_warnings_and_unforeseen_failures_reach_the_page(explorer, monkeypatch):
    def fail(*_, **__):
        with progress_bar("Patching", 4, "patch") as bar:
            bar.update(3)
            bar.refresh()
        warnings.warn("running hot", stacklevel=1)
        raise RuntimeError("out of memory")

    steps = []
    explorer.observe(lambda change: steps.append((change.new["doing"], change.new["fraction"])), "_progress")
    monkeypatch.setattr(bench, "concept_flow", fail)
    assert submit(explorer, "flow", pair="old/new") == "RuntimeError: out of memory"
    assert steps[0] == ("Following the effect", None) and ("Following the effect · Patching", 0.75) in steps
    assert explorer._reply["warnings"] == ["running hot"]


def test_suggestions_add_to_the_pairs(llama):
    replies = iter(["old", "old/new", "old, flew", "old/young, flew/swam"])
    explorer = mc.explore(llama, TEXT, llm=lambda _: next(replies))
    assert not submit(explorer, "suggest") and explorer.tree.pairs == ["old/new", "flew/swam"]


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "stable", "tau": 0.123456, "prepend_bos": False},
        {"method": "causal", "answers": {"old/new": (" a", " b")}, "chat": True},
        {"method": mc.Method("mlp", site="hook_mlp_out", at="word", k=5)},
    ],
    ids=["stable", "causal", "own"],
)
def test_a_tree_opens_alone_and_its_hint_makes_it_editable(llama, tiny_folder, settings, tmp_path, monkeypatch):
    tree = mc.concept_tree(llama, TEXT, PAIRS, **settings)
    tree.save(tmp_path / "it's.mctree")
    assert mc.explore(llama, tree).tree is tree
    monkeypatch.chdir(tiny_folder("llama").parent)  # where the model's name leads to it
    for alone, variables in ((mc.explore(tmp_path / "it's.mctree"), {}), (mc.explore(tree), {"model": None})):
        assert not alone._controls["editable"] and alone._controls["tau"]["value"] == tree.tau
        assert not submit(alone, "score", method=tree.method, tau="0.6") + submit(alone, "select", pair="Rome/Oslo")
        assert_code_gives_the_screen(alone)
        before, _, last = found('mc-hint">(.*?)</pre>', screen(alone))[0].rpartition("\n")
        exec(before, variables)
        editable = eval(last, variables)
        assert editable.tree.to_dict() == alone.tree.to_dict()
        assert not submit(editable, "add", typed="flew/swam")
        again = mc.concept_tree(llama, TEXT, f"{PAIRS} flew/swam", **settings | {"tau": 0.6})
        assert editable.tree.to_dict() == again.to_dict()


def test_a_tree_goes_on_under_other_settings(llama):
    tree = mc.concept_tree(llama, TEXT, PAIRS, "raw", k=5000, tau=0.8)
    assert mc.explore(llama, tree, tau=0.7).tree.to_dict() == tree.rescore(tau=0.7).to_dict()
    causal = mc.concept_tree(llama, TEXT, PAIRS, "causal")
    assert mc.explore(llama, tree, method="causal").tree.to_dict() == causal.to_dict()
    assert not submit(alone := mc.explore(tree), "score", method="paper") and alone.tree.k == 24


def test_bad_arguments_raise(llama, tiny_folder, tmp_path):
    many, tree = [("old", str(number)) for number in range(101)], mc.concept_tree(llama, TEXT, PAIRS)
    for arguments, kind, message in [
        ((llama,), TypeError, "text is missing"),
        (("gpt2", TEXT), TypeError, "mc.load"),
        ((tree, TEXT), TypeError, "no other argument"),
        ((tmp_path / "none",), ValueError, "no file"),
        ((llama, TEXT, many), ValueError, "at most 100 pairs"),
        ((llama, tree, PAIRS), TypeError, "its own pairs"),
        ((mc.load(tiny_folder("gpt2"), device="cpu"), tree), ValueError, "weights differ"),
    ]:
        with pytest.raises(kind, match=message):
            mc.explore(*arguments)


@pytest.mark.parametrize("settings", [{"method": "paper"}, {"k": 10}])
def test_a_tree_alone_refuses_settings_that_it_would_ignore(llama, settings):
    with pytest.raises(TypeError, match="no other argument"):
        mc.explore(mc.concept_tree(llama, TEXT, PAIRS, "raw", k=5), **settings)


@pytest.mark.model
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_patterns_are_those_of_plain_transformers(load_tiny, tiny_folder, name):
    model, prompt = load_tiny(name), (0, 40, 50, 60, 70, 80)
    expected = tiny.plain_model(tiny_folder(name))(torch.tensor([prompt]), output_attentions=True).attentions
    torch.testing.assert_close(read_heads(Setup(model), prompt, LAYER_2), expected[2][0], atol=1e-4, rtol=0)


def test_a_layer_too_large_to_draw_shows_one_head(llama):
    explorer = mc.explore(llama, "old" + " and" * 62, "old/new")
    assert not submit(explorer, "head", pair="old/new", layer=1, group=1)
    assert assert_code_gives_the_screen(explorer, model=llama)["heads"] == [(1, 2)]


@pytest.mark.parametrize("text", ["市长说，猫在睡觉。", "Привет 👩‍🔬 naïve", "ねこ が"])
def test_labels_spell_the_text(gpt2, text):
    setup = Setup(gpt2)
    labels = setup.labels(*setup.tokens([text]))
    assert len(labels) == len(gpt2.to_tokens(text)[0]) and "�" not in "".join(labels)
    assert set(text) <= set("".join(labels))
    spelled = "".join(setup.label(token) for token in gpt2.to_tokens(text)[0, 1:].tolist())
    assert spelled.encode().decode("unicode_escape").encode("latin-1").decode() == text
