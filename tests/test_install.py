"""The package, installed away from the checkout. Its dependencies are those of the environment that runs the tests."""

import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from st_hardneg.config.recipe import list_bundled_recipes

ROOT = Path(__file__).parent.parent
VERBS = ("cancel", "change", "renew", "print")
LOAD_RECIPES = """
from st_hardneg import Recipe
from st_hardneg.config.recipe import list_bundled_recipes
for name, path in list_bundled_recipes().items():
    assert "measured" in Recipe.from_pretrained(name).description.lower()
    print(path)
"""


def run_process(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's package as a git repository of its own."""
    directory = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "st_hardneg", "recipes"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, directory / name)
    run_process("git", "init", cwd=directory)
    run_process("git", "add", ".", cwd=directory)
    run_process(
        "git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "Test", cwd=directory
    )
    return directory


def install_package(requirement, tmp_path):
    """Install `requirement` into a new environment, check that it includes the recipes, and return its executable."""
    environment_directory = tmp_path / "environment"
    venv.create(environment_directory, symlinks=os.name != "nt")
    paths = sysconfig.get_paths(
        "venv", vars={"base": str(environment_directory), "platbase": str(environment_directory)}
    )
    python, command = Path(paths["scripts"], "python"), Path(paths["scripts"], "st-hardneg")
    run_process(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=tmp_path)
    # A path in a .pth file brings its packages, but not its own .pth files, and so not the editable checkout.
    Path(paths["purelib"], "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    recipes = [Path(line) for line in run_process(python, "-c", LOAD_RECIPES, cwd=tmp_path).splitlines()]
    assert [path.stem for path in recipes] == list(list_bundled_recipes())
    assert all(path.is_relative_to(environment_directory) for path in recipes)
    return command


def test_demo_runs_after_install_from_git_url(repository, tmp_path, model_path):
    command = install_package(f"git+{repository.as_uri()}", tmp_path)
    output = run_process(command, "demo", "--model", model_path, "--max-pairs", "48", "--max-steps", "1", cwd=tmp_path)
    assert "nDCG@10" in output


def test_printed_commands_lead_from_csv_to_verdict_after_wheel_install(repository, tmp_path, model_path):
    run_process(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=tmp_path)
    command = install_package(next(tmp_path.glob("*.whl")), tmp_path)
    rows = "".join(f"how do I {verb} item {n},To {verb} item {n} call us\n" for verb in VERBS for n in range(52))
    (tmp_path / "pairs.csv").write_text("Question,Answer\n" + rows)
    output = run_process(command, "audit", "pairs.csv", "--model", model_path, "--num-negatives", "1", cwd=tmp_path)
    page, sheet = re.search(r"open (\S+), mark the sample .* here as (\S+)\. ", output).groups()
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tab.goto((tmp_path / page).as_uri())
        for _ in range(20):
            tab.click("[data-mark=no]")
        with tab.expect_download() as download:
            tab.click("#review-save")
        download.value.save_as(tmp_path / sheet)
    output = run_process(command, *shlex.split(output.splitlines()[-1])[1:], cwd=tmp_path)
    assert re.search(r"from \d+ verdicts.*before.*after.*The trained model is", output, re.DOTALL)
    assert json.loads((tmp_path / "trained/results.json").read_text())["after"]["ndcg@10"] > 0
