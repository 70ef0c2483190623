"""The package as an installed whole."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mindcraft_tl as mc

ROOT = Path(__file__).parents[1]


def test_importing_and_help_load_nothing_heavy():
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules))"
    script += "; from mindcraft_tl.cli.main import main; main()"
    words = set(subprocess.check_output([sys.executable, "-c", script, "--help"], text=True).split())
    assert "tree" in words and not words & {"torch", "numpy", "pandas", "matplotlib", "transformers"}


@pytest.mark.parametrize("name", mc.__all__)
def test_public_names_exist(name):
    assert getattr(mc, name).__name__ == name


def test_only_the_model_folder_imports_transformer_lens():
    importers = [
        p for p in (ROOT / "mindcraft_tl").rglob("*.py") if re.search(r"(from|import) transformer_lens", p.read_text())
    ]
    assert {path.relative_to(ROOT).parts[1] for path in importers} == {"model"}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.long
def test_it_runs_installed_outside_the_checkout(source, tiny_folder, tmp_path):
    copy, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "nbs"))
    if source == "wheel":  # built from the source archive, so that a file missing there shows
        subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=copy, check=True)
        (requirement,) = copy.glob("dist/*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm copy"):
            subprocess.run(["git", *command.split()], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, requirement]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def modules(root):
        return {
            path.relative_to(root)
            for path in (root / "mindcraft_tl").rglob("*")
            if path.suffix in (".py", ".pyi", ".js", ".css", ".bib")
        }

    assert modules(site) == modules(ROOT)
    command = [site / "bin/mindcraft", "tree", "a red kite", "kite/bus", "--model", tiny_folder("gpt2"), "--json"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert json.loads(printed)["branch_layers"] == {"kite/bus": 0}
