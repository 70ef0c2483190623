"""The notebooks run, and the package is their export."""

import json
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import tiny
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import mindcraft_tl as mc
from mindcraft_tl.model import load as loading
from mindcraft_tl.model.identity import weights_checksum
from mindcraft_tl.model.setup import Setup

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
MARKS = {
    "tutorials/hooks": [pytest.mark.model, tiny.needs_hooked],
    "tutorials/interventions": [pytest.mark.skip(reason="its model has 1.7B parameters; run it in JupyterLab")],
}


def code_cells(path):
    return [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]


def name_of(path):
    return path.relative_to(ROOT / "nbs").with_suffix("").as_posix()


def marks_of(path):
    name = name_of(path)
    is_manual = name == "index" or name.startswith("tutorials/")
    code = "".join(line for cell in code_cells(path) for line in cell["source"])
    loads_a_model = re.search(r"gpt2\"|SmolLM2|pythia", code)
    return [pytest.mark.long, *MARKS.get(name, [])] if is_manual or loads_a_model else []


def state_of(model):
    return weights_checksum(model), Setup(model).hooked, model.training, repr(model.cfg), repr(model.tokenizer)


@pytest.fixture(scope="module")
def spare_models():
    for module in pkgutil.walk_packages(mc.__path__, "mindcraft_tl."):
        import_module(module.name)  # now, or it would keep the `load` that lends
    return {}


@pytest.fixture
def lent_models(spare_models, monkeypatch):
    """Loading takes longer than most notebooks, so a model that one leaves unchanged goes to the next."""
    load, lent = loading.load, {}

    def lend(name, *args, **options):
        if args or options or not isinstance(name, str) or name in lent:
            return load(name, *args, **options)
        lent[name] = spare_models.pop(name, None) or ((model := load(name)), state_of(model))
        return lent[name][0]

    monkeypatch.setattr(loading, "load", lend)
    monkeypatch.setattr(mc, "load", lend)
    yield
    spare_models.update({name: (model, state) for name, (model, state) in lent.items() if state_of(model) == state})


@pytest.mark.usefixtures("lent_models")
@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=name_of(path), marks=marks_of(path)) for path in NOTEBOOKS],
)
def test_notebook_runs(path, monkeypatch):
    """Each runs in a namespace of its own but in this process, which saves importing torch every time."""
    monkeypatch.chdir(path.parent)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    try:
        for cell in code_cells(path):
            shell.run_cell("".join(cell["source"])).raise_error()
    finally:
        shell.reset()
        InteractiveShell.clear_instance()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_committed_outputs_are_fit_to_read(path):
    outputs = [output for cell in code_cells(path) for output in cell["outputs"]]
    assert outputs, "run the notebook and save it"
    for output in outputs:
        assert output["output_type"] != "error" and output.get("name") != "stderr"
        assert not any("widget" in kind for kind in output.get("data", {}))


def test_the_package_is_a_fresh_export(tmp_path):
    def modules(root):
        return {path.relative_to(root).as_posix(): path.read_text() for path in (root / "mindcraft_tl").rglob("*.py")}

    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    (tmp_path / "mindcraft_tl").mkdir()
    for name in ("pyproject.toml", "settings.ini", "mindcraft_tl/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    assert modules(tmp_path) == modules(ROOT)


@pytest.mark.parametrize(
    ("notebook", "kind", "file"),
    [
        ("index", "ConceptHierarchy", "everyday.mchier"),
        ("tutorials/taxonomy", "ConceptHierarchy", "everyday.mchier"),
        ("tutorials/heads", "HeadScores", "gpt2.mcheads"),
    ],
)
def test_a_tutorials_stored_text_is_that_of_its_stored_file(notebook, kind, file):
    outputs = [output for cell in code_cells(ROOT / f"nbs/{notebook}.ipynb") for output in cell["outputs"]]
    texts = ["".join(output.get("data", {}).get("text/plain", "")) for output in outputs]
    assert repr(getattr(mc, kind).load(ROOT / "nbs/tutorials" / file)) in texts
