import io
import json

import pytest

import mindcraft_tl as mc
from mindcraft_tl.cli.main import main

TEXT = "The old pilot flew 90 km/h to New York today"


def run(capsys, *args):
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    return stop.value.code, *capsys.readouterr()


def test_tree(capsys, tiny_folder, tmp_path):
    folder, pairs = tiny_folder("llama"), ["old/new pilot/goose", "New York/Rome", r"km\/h/mph"]
    options = ["--model", folder, "--k", 5, "--tau", 0.8, "--no-bos"]
    expected = mc.concept_tree(mc.load(folder), TEXT, pairs, k=5, tau=0.8, prepend_bos=False)
    assert run(capsys, "tree", TEXT, *pairs, *options)[:2] == (0, f"{expected}\n")

    files = ["--save", tmp_path / "a.mctree", "--figure", tmp_path / "a.PDF"]
    code, out, _ = run(capsys, "tree", TEXT, *pairs, *options, "--json", *files)
    assert (code, json.loads(out)["branch_layers"]) == (0, expected.branch_layers)
    assert mc.ConceptTree.load(tmp_path / "a.mctree").to_dict() == json.loads(out)
    assert (tmp_path / "a.PDF").read_bytes().startswith(b"%PDF")
    assert str(folder.parent) not in out


@pytest.mark.parametrize("counterfactual", ["old/young", TEXT.replace("old", "young")])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_flow(capsys, tiny_folder, tmp_path, counterfactual, system):
    folder = tiny_folder("llama")
    text = [{"role": "system", "content": system}, {"role": "user", "content": TEXT}] if system else TEXT
    expected = mc.concept_flow(mc.load(folder), text, mc.Swap("old", "young"), (" a", " b"), components=True)
    command = ["flow", TEXT, counterfactual, "--model", folder, "--answers", " a", " b", "--components"]
    files = ["--save", tmp_path / "a.mcflow", *(["--system", system] if system else ["--figure", tmp_path / "a.svg"])]
    assert run(capsys, *command, *files)[:2] == (0, f"{expected}\n")
    assert mc.ConceptFlow.load(tmp_path / "a.mcflow").to_dict() == expected.to_dict()


def test_a_flow_with_heads_at_some_words(capsys, tiny_folder):
    folder, other = tiny_folder("llama"), "A hen/owl is"
    options = {"words": ["A", -3], "layers": [0, 2, 3], "last_token_apart": True}
    expected = mc.concept_flow(mc.load(folder), "A cat is", mc.Text(other), None, "words", **options)
    command = ["flow", "A cat is", other, "--model", folder, "--words", "A", "--words", "-3", "--layers", "0,2-3"]
    assert run(capsys, *command, "--last-token-apart", "--whole")[:2] == (0, f"{expected}\n")
    assert "--whole" in run(capsys, *command)[2] and "At " in expected.summary()


def test_a_flow_of_equal_prompts_is_refused_before_a_model_is_loaded(capsys, tmp_path):
    code, out, err = run(capsys, "flow", TEXT, TEXT, "--model", tmp_path / "absent")
    assert (code, out) == (2, "") and "is the text itself" in err


def test_check_leads_with_the_verdicts(capsys, tiny_folder, tmp_path):
    model, command = (
        mc.load(tiny_folder("llama")),
        ["tree", TEXT, "old/new", "--model", tiny_folder("llama"), "--check"],
    )
    expected = mc.verdicts(model, mc.concept_tree(model, TEXT, "old/new"))
    assert run(capsys, *command, "--report", tmp_path / "a.html")[:2] == (0, f"{expected}\n")
    assert expected.verdicts["old/new"] in (tmp_path / "a.html").read_text()
    (row,) = json.loads(run(capsys, *command, "--json")[1])["verdicts"]
    assert (row["verdict"], row["reason"]) == (expected.verdicts["old/new"], expected.reasons["old/new"])


def test_from_bare_text_to_a_summary_and_a_report(capsys, tiny_folder, tmp_path):
    files = ["--save", tmp_path / "a.mctree", "--report", tmp_path / "a.html"]
    code, out, _ = run(capsys, "tree", TEXT, "--model", tiny_folder("llama"), *files)
    tree = mc.ConceptTree.load(tmp_path / "a.mctree")
    assert code == 0 and len(tree.pairs) >= 4 and out.split() == f"{tree} {tree.summary()}".split()
    assert (tmp_path / "a.html").read_text().count('class="mc-branch"') == len(tree.pairs)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["Old/new"], "Did you mean 'old'?"),
        (["old"], "malformed"),
        (["old/new", "--tau", 2], "out of range"),
        (["old/new", "--figure", "tree.docx"], ".png, .svg, .pdf"),
        (["old/new", "--save", "no/such/folder/a"], "folder does not exist"),
        (["old/new", "--save", "a.png", "--figure", "a.png"], "same file name"),
        (["old/new", "--report", "no/such/folder/a.html"], "folder does not exist"),
        (["old/new", "--llm", "http://127.0.0.1/v1"], "pairs were given"),
        (["--llm", "gpt-4o"], "not a URL"),
        (["old/new"], "Cannot find or read the model"),
    ],
)
def test_bad_input_is_one_line_and_comes_before_loading(capsys, tmp_path, args, message):
    code, out, err = run(capsys, "tree", TEXT, *args, "--model", tmp_path / "missing")
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err


def test_output_that_the_console_cannot_encode(tiny_folder, tmp_path, monkeypatch):
    redirected = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr("sys.stdout", redirected)
    with pytest.raises(SystemExit, match="0"):
        main(["tree", TEXT, "old/猫,", "pilot/goose", f"--model={tiny_folder('llama')}", f"--save={tmp_path}/a.mctree"])
    tree = mc.ConceptTree.load(tmp_path / "a.mctree")
    assert tree.pairs == ["old/猫", "pilot/goose"] and redirected.buffer.getvalue().decode() == f"{tree}\n"


def test_a_figure_that_fails_leaves_the_old_file(capsys, tiny_folder, tmp_path, monkeypatch):
    def fail(figure, file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    (tmp_path / "a.png").write_bytes(b"old")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    code, _, err = run(capsys, "tree", TEXT, "old/new", "--model", tiny_folder("llama"), "--figure", tmp_path / "a.png")
    assert code == 2 and "No space" in err and (tmp_path / "a.png").read_bytes() == b"old"
