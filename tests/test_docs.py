"""The docs' Python examples run, their links resolve, and their commands are valid.

A page's `python` blocks run in order and in one namespace. Blocks fenced as `py` need the Hub or user input.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import st_hardneg
from st_hardneg.cli.commands import app
from st_hardneg.config.settings import CallbackSettings, LossSettings

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
STANDALONE_PAGE = "other-models.md"  # each of its blocks is a complete script
TEST_MODEL_TYPES = {
    "sentence-transformers/all-MiniLM-L6-v2": "dense",
    "naver/splade-v3": "sparse",
    "colbert-ir/colbertv2.0": "multi",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "reranker",
}


def find_python_blocks(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text("utf-8"), re.DOTALL | re.MULTILINE)


def collect_scripts():
    """Return the distinct scripts of the current pages and of each release's pages, by name."""
    current = {"\n".join(find_python_blocks(name)): name for name in PAGES if name != STANDALONE_PAGE}
    current |= {block: f"{STANDALONE_PAGE}-{n}" for n, block in enumerate(find_python_blocks(STANDALONE_PAGE), 1)}
    released = {path.read_text("utf-8"): f"{path.parts[-3]}/{path.stem}" for path in RELEASED_EXAMPLES}
    return {name: script for script, name in (released | current).items() if script and name != "README.md"}


def collect_commands():
    """Return (page name, command line after the program's name) for each command that the docs show."""
    pattern = r"^(?:st-hardneg|.* -m st_hardneg.cli) (.*)"
    texts = {name: page.read_text("utf-8").replace("\\\n", "") for name, page in PAGES.items()}
    return [(name, line) for name, text in texts.items() for line in re.findall(pattern, text, re.MULTILINE)]


RELEASED_EXAMPLES = sorted(ROOT.glob("tests/stored/release-*/examples/*.txt"))
SCRIPTS, COMMANDS = collect_scripts(), collect_commands()


def test_readme_example_runs_in_new_process(tmp_path):
    (tmp_path / "example.py").write_text("\n".join(find_python_blocks("README.md")))
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "Mining round 3" in result.stderr and "train_loss" in result.stdout


@pytest.mark.parametrize("name", SCRIPTS)
def test_current_and_released_examples_run(name, model, model_paths, pairs, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, namespace = SCRIPTS[name], {"model": model, "pairs": pairs.select(range(0, 48, 3)), "corpus": corpus}
    for hub_name, model_type in TEST_MODEL_TYPES.items():
        script = script.replace(hub_name, model_paths[model_type])
    exec(compile(script, name, "exec"), namespace)
    imported_names = re.findall(r"^from st_hardneg import (\w+)", script, re.MULTILINE)
    assert imported_names and all(namespace[imported] is getattr(st_hardneg, imported) for imported in imported_names)


def test_links_resolve():
    pattern = r"\]\((?!https?:)([^)#]*)#?([^)]*)\)"
    links = [(page, *link) for page in PAGES.values() for link in re.findall(pattern, page.read_text("utf-8"))]
    assert len(links) > len(PAGES)
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page.name, path)
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, (page.name, path)


def test_documented_commands_accept_their_flags():
    program, checked_names = get_command(app), set()
    for page_name, line in COMMANDS:
        command, words = program, line.split()
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        valid_flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert set(re.findall(r"--[\w-]+", line)) <= valid_flags, (page_name, line)
        checked_names.add(command.name)
    assert checked_names >= {"audit", "train", "evaluate", "mine", "import"}


def test_reference_lists_every_setting():
    text, names = PAGES["reference.md"].read_text("utf-8"), [*CallbackSettings.model_fields, *LossSettings.model_fields]
    assert [name for name in names if f"`{name}`" not in text] == []
