"""Reading questions, and analogies against a plain computation."""

import json
from itertools import permutations

import numpy as np
import openpyxl
import plain_heads
import pytest
import torch
from explained import assert_explained
from pictures import assert_legible, by_gid
from plain_heads import plain_llama  # noqa: F401
from scipy import stats

import mindcraft_tl as mc
from mindcraft_tl.base.statistics import clustered_error
from mindcraft_tl.lenses.accuracy import answered, held_out
from mindcraft_tl.lenses.questions import load_tasks

PAIRS = [("cats", "cat"), ("dogs", "dog"), ("ice ages", "ice age"), ("oxen", "ox"), ("hens", "hen"), ("rats", "rat")]
QUESTIONS = [(*one, *other) for one, other in permutations(PAIRS, 2)]
HEADS = [(0, 1), (1, 2), (3, 0)]
FILE = ": teams\nBoston Red_Sox Zürich FCZ\n: plural\ncats cat dogs dog\nhens hen oxen ox\n"
READ = {
    "teams": [("Boston", "Red Sox", "Zürich", "FCZ")],
    "plural": [("cats", "cat", "dogs", "dog"), ("hens", "hen", "oxen", "ox")],
}


def load_questions(*args):
    return {name: task.questions for name, task in load_tasks(*args).items()}


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n"),
        FILE.replace("\n", " \n\n").replace(" cat ", "   cat  "),
        FILE.replace(" ", "\t").replace("_", " ").replace("ü", "u\u0308").rstrip(),
        FILE + ":teams\nBoston Red_Sox Zürich FCZ",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (path := tmp_path / "questions.txt").write_bytes(text.encode())
    assert load_questions(path, None) == READ
    assert load_questions(str(path), "plural") == {"plural": READ["plural"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((FILE + "\na b c\n").encode(), "line 7 is malformed: 'a b c'"),
        ((FILE + "New York a b c").encode(), "line 6 .* New_York"),
        ((FILE + "a, b, c, d").encode(), "line 6"),
        ((FILE + ":\n").encode(), "line 6"),
        (f"My four word title\n{FILE}".encode(), "line 1"),
        (FILE.encode("cp1252"), "Save it as UTF-8"),
        ((FILE + "New York\tUnited States").encode(), "line 6"),
        (b"Peru Lima\nNew York United States", "line 2"),
        (b"Peru\tLima\nNew York\nChile\tSantiago", "line 2"),
        (b"input\toutput\tnote\nPeru\tLima\tok\nChile\t\tto do", "line 3"),
        (b"New York\tUSA\tcity", "line 1"),
        (b"Peru\tLima\nPeru\tCusco", "make no question"),
        (b": empty\n", "no questions"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (path := tmp_path / "questions.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_questions(path, None)


@pytest.mark.parametrize("comment", ["# checked in May", "#checked it in May", "// a b c", "  % one\ttwo\tthree", "#"])
def test_a_comment_is_no_question(tmp_path, comment):
    text = f"{comment}\n: plural\n{comment}\ncat cats dog dogs # the usual one\nC C# F F#\n#a a #b b\n"
    (path := tmp_path / "questions.txt").write_text(text)
    questions = [("cat", "cats", "dog", "dogs"), ("C", "C#", "F", "F#"), ("#a", "a", "#b", "b")]
    assert load_questions(path) == {"plural": questions}


PLACES = {"New York": "United States", "Lima": "Peru"}
ASKED = [("Peru", "Lima", "United States", "New York"), ("United States", "New York", "Peru", "Lima")]
RECORDS = [{"id": 7, "output": answer, "input": word} for word, answer in PLACES.items()]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "New York\tUnited States\nLima\tPeru"),
        ("a.txt", "New_York United_States\r\n\r\nLima   Peru # checked\r\n"),
        ("a.tsv", '\ufeffMy places\n\nInput\tOutput\n"New York"\tUnited States\t\nLima\tPeru\nLima\tPeru'),
        ("a.tsv", "\tinput\toutput\n0\tNew York\tUnited States\n1\tLima\tPeru"),
        ("a.csv", "id,target,source\n1,United States,New York\n,,\n2,Peru,Lima\n"),
        ("city-country.csv", "City; Country\nNew York; United States\nLima; Peru"),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps(PLACES)),
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_files_of_pairs(tmp_path, name, text):
    (path := tmp_path / name).write_bytes(text.encode())
    assert load_questions(path) == {"analogies": ASKED}


def test_pairs_in_python_a_workbook_and_a_folder(tmp_path):
    for given in (PLACES, PLACES.items(), RECORDS, ["\t".join(pair) for pair in PLACES.items()], {"analogies": PLACES}):
        assert load_questions(given) == {"analogies": ASKED}
    book = openpyxl.Workbook()
    for pair in PLACES.items():
        book.active.append(pair)
    book.save(tmp_path / "places.xlsx")
    (tmp_path / "metadata.json").write_text('{"name": "mine"}')
    (tmp_path / "kinds").mkdir()
    (tmp_path / "kinds/L01 [kinds].txt").write_text("cat\tpet/house_cat\noak\ttree\nhen\tbird/pet\n")
    tasks = load_tasks(tmp_path)
    assert list(tasks) == ["L01 [kinds]", "places"] and tasks["places"].questions == ASKED
    kinds = tasks["L01 [kinds]"]
    assert kinds.answers["cat"] == ("pet", "house cat") and "house cat" in kinds.words
    assert len(kinds.questions) == 5 and ("pet", "cat", "bird", "hen") not in kinds.questions  # it holds an answer


def test_todds_lists_need_no_options(shared):
    tasks = load_tasks(shared / "data/words")
    assert len(tasks) == 7 and all(len(task.questions) == 5_000 for task in tasks.values())
    listed = {tuple(row.values()) for row in json.loads((shared / "data/words/landmark-country.json").read_text())}
    assert all({(b, a), (d, c)} <= listed and a != c for a, b, c, d in tasks["landmark-country"].questions)
    assert f"500 drawn from {len(dict(listed)):,} pairs" in tasks["landmark-country"].note


@pytest.mark.model
def test_pairs_are_scored_as_their_questions_and_any_answer_counts(model, llama_hf):
    pairs = [(word, answer) for answer, word in PAIRS]
    assert mc.analogies(model, pairs).to_frame().equals(mc.analogies(model, QUESTIONS).to_frame())
    answers = {word: [answer, f"{word}z"] for word, answer in pairs}
    found = mc.analogies(model, list(answers.items()), prefix="two ").to_frame()["accuracy_without_query"]
    states = {w: plain_heads.states(llama_hf, f"two {w}")[:, -1] for word in answers for w in (word, *answers[word])}
    for layer in range(4):
        vectors = {word: state[layer] for word, state in states.items()}
        nearest = [(plain_heads.nearest(vectors, a, b, d, (a, b, d)), d) for a, b, _, d in QUESTIONS]
        assert found[layer] == pytest.approx(np.mean([word in answers[d] for word, d in nearest]))
    assert any(word.endswith("z") and word in answers[d] for word, d in nearest)


def test_word2vecs_own_file(shared):
    path = shared / "data/analogies/questions-words.txt"
    tasks = load_questions(path, None)
    assert len(tasks) == 14 and len(tasks["family"]) == 506
    lines = {tuple(line.split()) for line in path.read_text().splitlines() if line[0] != ":"}
    assert {question for listed in tasks.values() for question in listed} == lines


def right(vectors, without_query):
    return [plain_heads.nearest(vectors, a, b, d, (a, b, d) * without_query) == c for a, b, c, d in QUESTIONS]


@pytest.mark.model
def test_accuracy_against_plain_transformers(model, llama_hf):
    lens = mc.lens(model, HEADS)
    result = mc.analogies(model, QUESTIONS, {"raw": None, "some": lens}, prefix="two ")
    frame = result.to_frame().set_index(["lens", "layer"])
    states = {word: plain_heads.states(llama_hf, f"two {word}")[:, -1] for pair in PAIRS for word in pair}
    for name, matrix in (("raw", np.eye(48)), ("some", plain_heads.lens_matrix(llama_hf, HEADS))):
        single = mc.analogy(model, "ice ages - ice age + hen", states, lens if name == "some" else None, "two ")
        for layer in range(4):
            vectors = {word: state[layer] @ matrix for word, state in states.items()}
            found = frame.loc[name, layer][["accuracy", "accuracy_without_query"]].tolist()
            assert found == pytest.approx([np.mean(right(vectors, False)), np.mean(right(vectors, True))])
            query = ("ice ages", "ice age", "hen")
            expected = [plain_heads.nearest(vectors, *query, without) for without in ((), query)]
            assert single.loc[layer, ["nearest", "nearest_without_query"]].tolist() == expected
    assert frame["accuracy"].nunique() > 2 and not frame["accuracy"].equals(frame["accuracy_without_query"])


@pytest.mark.model
def test_a_control_is_as_many_other_heads_at_the_same_rank(model):
    lower, upper = ([(layer, head) for layer in layers for head in range(4)] for layers in ((0, 1), (2, 3)))
    lenses = {"lower": mc.lens(model, lower).low_rank(4), "upper": mc.lens(model, upper).low_rank(4)}
    result = mc.analogies(model, QUESTIONS, lenses | {"all": mc.lens(model, "all"), "raw": None})
    frame, best = result.to_frame().set_index(["lens", "layer"]), result.best(False).set_index("lens")
    own, control = frame["accuracy_without_query"], frame["random_accuracy_without_query"]
    assert control["lower"].tolist() == pytest.approx(own["upper"].tolist()) != own["lower"].tolist()
    assert control[["all", "raw"]].isna().all()
    assert best.loc["lower", "random_accuracy"] == pytest.approx(best.loc["upper", "accuracy"])
    assert best.loc["all", "gain"] == pytest.approx(best.loc["all", "accuracy"] - best.loc["raw", "accuracy"])


@pytest.mark.model
def test_each_word_is_run_once(model):
    runs = []
    hooks = [("blocks.0.hook_resid_pre", lambda resid, hook: runs.append(len(resid)))]
    lenses, tasks = {"raw": None, "some": mc.lens(model, HEADS)}, {"first": QUESTIONS, "second": QUESTIONS[:9]}
    assert mc.analogies(model, tasks, lenses, fwd_hooks=hooks).run.hooked and runs == [1] * 12


def test_a_layer_is_never_scored_on_the_questions_that_chose_it():
    clusters = torch.tensor([0, 1, 2, 3, 0, 1])
    correct = torch.stack([clusters % 2 == 0, clusters % 2 == 1, clusters == 0])  # each layer is lucky on one half
    layers, results = held_out(correct, clusters)
    assert (layers, results.sum()) == ((1, 0), 0)
    assert held_out(correct, clusters * 0)[1].isnan().all()


def test_repeating_a_cluster_does_not_shrink_the_error():
    values = torch.tensor([1.0, 0, 1, 1, 0], dtype=torch.float64)
    assert clustered_error(values.repeat(20), torch.arange(5).repeat(20)) == pytest.approx(stats.sem(values))


def test_a_tie_is_a_miss():
    assert not answered(torch.ones(5, 3), torch.tensor([[1, 2, 0, 3]])).any()
    assert not answered(torch.zeros(5, 3), torch.tensor([[1, 2, 0, 3]])).any()


def test_the_concept_lens_beats_raw_states_on_capitals(gpt2, shared):
    lens = mc.lens(gpt2, mc.HeadScores.load(plain_heads.GPT2_SCORES).top("concept"))
    path = shared / "data/analogies/questions-words.txt"
    raw, concept = (
        mc.analogies(gpt2, path, lens, "capital-common-countries", "Last year we flew to ").best().itertuples()
    )
    assert concept.accuracy > raw.accuracy + 0.03 and concept.accuracy > concept.random_accuracy + 0.1


def test_figures(tiny_folder):
    model = mc.load(tiny_folder("llama"), device="cpu")
    whole, tasks = mc.lens(model, HEADS, "$a$"), {f"$task {n}$": QUESTIONS[n:] for n in range(4)}
    result = mc.analogies(model, tasks, {"_raw": None} | {f"r{r}": whole.low_rank(r) for r in (16, 2, 4)}, controls=1)
    assert_explained(result, result.best())
    assert_legible(figure := result.plot(query_words=False))
    shown = result.to_frame().query("task == '$task 3$' and lens == 'r2'")
    assert figure.axes[3].lines[2].get_ydata().tolist() == shown["accuracy_without_query"].tolist()
    assert_legible(figure := result.plot_sweep("rank", "$task 1$"))
    best = result.best().query("task == '$task 1$'").set_index("lens")["accuracy"]
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[r, best[f"r{r}"]] for r in (2, 4, 16)]
    assert by_gid(figure, "raw")[0].get_ydata()[0] == best["_raw"] and "$task 2$" in repr(result)
    with pytest.raises(ValueError, match="do not differ in n_heads"):
        result.plot_sweep("n_heads")


def test_bad_input(tiny_folder, gpt2):
    model = mc.load(tiny_folder("llama"), device="cpu")
    many = [(f"a{n}", f"b{n}", f"c{n}", f"d{n}") for n in range(2000)]
    for call, error, message in [
        (
            lambda: mc.analogies(model, READ, tasks=["Plural"]),
            ValueError,
            "Unknown task 'Plural'. Did you mean 'plural'",
        ),
        (lambda: mc.analogies(model, [QUESTIONS[0], ("a", "b")]), ValueError, "Question 2 .* malformed"),
        (lambda: mc.analogies(model, [("a", "b", "c", 4)]), TypeError, "not 4"),
        (lambda: mc.analogies(model, "no-such.txt"), ValueError, "no file"),
        (lambda: mc.analogies(model, READ, prefix="We met"), ValueError, "End it with a space"),
        (lambda: mc.analogies(model, READ, prefix={"teams": ""}), ValueError, "no entry for the task 'plural'"),
        (lambda: mc.analogies(model, many), ValueError, "limit is 5,000"),
        (lambda: mc.analogies(gpt2, READ, mc.lens(model, HEADS)), ValueError, "another shape"),
        (lambda: mc.analogy(model, "a + b - c", ["d"]), ValueError, "malformed"),
        (lambda: mc.analogy(model, "a - b + d", ["d"]), ValueError, "no candidates"),
        (lambda: mc.analogy(model, "a - b + d", "cat"), TypeError, "list of words"),
    ]:
        with pytest.raises(error, match=message):
            call()
