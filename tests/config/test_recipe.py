import math
import warnings

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from sentence_transformers import SentenceTransformerTrainer
from typer.testing import CliRunner

from st_hardneg import CachedDenoisedMultipleNegativesRankingLoss, Recipe
from st_hardneg.cli.commands import app
from st_hardneg.config.recipe import SECTIONS, list_bundled_recipes
from st_hardneg.config.recipe_yaml import MAX_RECIPE_BYTES
from st_hardneg.mining.job import MiningJob

BUNDLED_NAMES = [
    "ance",
    "balanced",
    "bm25-dense",
    "cross-encoder",
    "debiased",
    "large-corpus",
    "margin-window",
    "near-duplicates",
    "trusted-labels",
]


def test_bundled_recipes_differ_and_balanced_equals_the_defaults():
    assert list(list_bundled_recipes()) == BUNDLED_NAMES
    assert len({Recipe.from_pretrained(name) for name in BUNDLED_NAMES}) == len(BUNDLED_NAMES)
    assert Recipe.from_pretrained("balanced") == Recipe()


@pytest.mark.parametrize("name", BUNDLED_NAMES)
def test_each_bundled_recipe_trains(name, model, model_path, pairs, corpus, tmp_path, monkeypatch):
    recipe = Recipe.from_pretrained(name)
    local_models = {"proposers": [name if name in ("model", "bm25") else model_path for name in recipe.miner.proposers]}
    recipe = recipe.updated(miner=local_models, training={"per_device_train_batch_size": 8, "num_train_epochs": 2})
    rounds, refresh = [], MiningJob.run_round
    monkeypatch.setattr(MiningJob, "run_round", lambda *arguments: rounds.append(1) or refresh(*arguments))
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    arguments = recipe.build_training_arguments(tmp_path, save_strategy="no", report_to="none", disable_tqdm=True)
    trainer = SentenceTransformerTrainer(model, arguments, pairs.select(range(16)), loss=recipe.build_loss(model))
    trainer.add_callback(recipe.build_callback(corpus))
    result = trainer.train()
    assert result.global_step == 4
    assert math.isfinite(result.training_loss)
    assert not torch.equal(before, torch.nn.utils.parameters_to_vector(model.parameters()).cpu())
    if recipe.refresh is None or recipe.refresh.every is None:
        assert (len(rounds) > 1) == (recipe.refresh is not None)


def test_builders_apply_settings_and_options_override_them(shared_model, pairs, tmp_path):
    recipe = Recipe().updated(
        miner={"num_negatives": 2, "seed": 5}, loss={"scale": 50, "mini_batch_size": 4}, training={"max_steps": 7}
    )
    loss = recipe.build_loss(shared_model)
    assert isinstance(loss, CachedDenoisedMultipleNegativesRankingLoss)
    assert (loss.scale, loss.mini_batch_size) == (50, 4)
    assert recipe.build_loss(shared_model, scale=10).scale == 10
    miner = recipe.build_miner(shared_model, pairs, seed=6)
    assert (miner.negative_columns, miner.settings.seed) == (["negative_1", "negative_2"], 6)
    arguments = recipe.build_training_arguments(tmp_path, learning_rate=0.5)
    assert (arguments.max_steps, arguments.learning_rate) == (7, 0.5)


@pytest.mark.parametrize(
    ("setting", "options", "expected"),
    [
        (True, {}, True),
        (False, {}, False),
        (False, {"gradient_checkpointing": True}, True),
        (True, {"gradient_checkpointing": False}, False),
        (True, {"activation_checkpointing": False}, False),
    ],
)
def test_gradient_checkpointing_maps_to_the_current_training_argument(setting, options, expected, tmp_path):
    recipe = Recipe().updated(training={"gradient_checkpointing": setting})
    with warnings.catch_warnings(action="error", category=FutureWarning):
        assert recipe.build_training_arguments(tmp_path, **options).activation_checkpointing is expected


def test_card_does_not_evaluate_template_syntax_in_user_text(tmp_path):
    Recipe(description="{{ 6 * 7 }}", results={"{% raw %}": "{# note #}"}).save_pretrained(tmp_path)
    text = ModelCard.load(tmp_path / "README.md").text
    assert "{{ 6 * 7 }}" in text and "| {% raw %} | {# note #} |" in text


@pytest.mark.parametrize("name", BUNDLED_NAMES)
def test_saved_recipe_contains_every_setting(name, tmp_path):
    recipe = Recipe.from_pretrained(name)
    recipe.save_pretrained(tmp_path)
    assert Recipe.from_pretrained(tmp_path) == Recipe.from_pretrained(str(tmp_path / "recipe.yaml")) == recipe
    saved = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    for section in SECTIONS:
        assert list(saved[section] or ()) == list(dict(getattr(recipe, section) or {}))


def test_card_shows_results_which_do_not_affect_equality(tmp_path):
    recipe = Recipe(description="For τ⁺ fans", results={"nDCG@10 | dev": 71.5})
    assert recipe == Recipe() != Recipe(refresh=None)
    recipe.save_pretrained(tmp_path / "custom")
    card = ModelCard.load(tmp_path / "custom" / "README.md")
    assert card.data.library_name == "st-hardneg"
    for text in ("For τ⁺ fans", "| nDCG@10 \\| dev | 71.5 |", "num_negatives:", "from_pretrained('./custom')"):
        assert text in card.text
    assert Recipe.from_pretrained(tmp_path / "custom").results == recipe.results
    assert recipe.updated(description="new").results == recipe.results
    assert recipe.updated(miner={"seed": 9}).results == {}
    assert recipe.updated(miner={"seed": 9}).description == recipe.description
    bundled = Recipe.from_pretrained("balanced")
    assert bundled.updated().description and not bundled.updated(miner={"seed": 9}).description


def test_saving_next_to_a_model_preserves_its_card(tmp_path):
    (tmp_path / "README.md").write_text("A model")
    Recipe().save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "A model"
    assert "## Settings" in (tmp_path / "RECIPE.md").read_text()


def test_recipe_with_bom_crlf_exponent_and_date_is_parsed(tmp_path):
    path = tmp_path / "r.yaml"
    path.write_bytes(b"\xef\xbb\xbftraining:\r\n  learning_rate: 3e-5\r\nresults:\r\n  day: 2024-01-02\r\nloss: {}\r\n")
    recipe = Recipe.from_pretrained(path)
    assert (recipe.training.learning_rate, recipe.results) == (3e-5, {"day": "2024-01-02"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("miner: {num_negative: 3}", "Did you mean 'num_negatives'"),
        ("minr: {}", "Did you mean 'miner'"),
        ("miner: {alpha: 1.5}", r"miner.alpha=1.5: .*less than or equal to 1"),
        ("format_version: 2\nnew_section: {}", "format_version 2.*Upgrade"),
        ("training: {output_dir: elsewhere}", "Unknown setting 'output_dir'"),
        ("training: {push_to_hub: true}", "Unknown setting 'push_to_hub'"),
        ("training: {report_to: all}", "Unknown setting 'report_to'"),
        ("miner: {guide: {trust_remote_code: true}}", "Unknown setting 'trust_remote_code'"),
        ("miner: {guide: [a]}", "stores models by name"),
        ("description: !!python/object/apply:builtins.str [a]", "could not determine a constructor"),
        ("results: {a: &a [1, 1], b: [*a, *a]}", "aliases"),
        ("miner: {seed: 1}\nminer: {alpha: 0.9}", "'miner' occurs twice"),
        pytest.param("results: " + "[" * 5000, "nest 16 levels", id="deep"),
        pytest.param("#" * (MAX_RECIPE_BYTES + 1), "the limit is 65,536", id="large"),
        ("", "a YAML mapping"),
        ("miner: [", "line 1"),
    ],
)
def test_invalid_recipe_error_names_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)r.yaml: .*{message}"):
        Recipe.from_pretrained(tmp_path / "r.yaml")


def test_unknown_names_and_model_objects_are_rejected(shared_model):
    with pytest.raises(FileNotFoundError, match="Did you mean 'balanced'"):
        Recipe.from_pretrained("balance")
    with pytest.raises(ValueError, match="is for a Hub repo"):
        Recipe.from_pretrained("balanced", revision="v1")
    with pytest.raises(ValueError, match="guide holds a SentenceTransformer"):
        Recipe().updated(miner={"guide": shared_model})


def test_push_and_load_by_revision(hub):
    first, second = Recipe.from_pretrained("margin-window"), Recipe.from_pretrained("ance")
    revision = first.push_to_hub("recipe").rsplit("/", 1)[1]
    second.push_to_hub("me/recipe")
    assert Recipe.from_pretrained("me/recipe") == second
    assert Recipe.from_pretrained("me/recipe", revision=revision) == first
    assert set(hub["me/recipe"]["main"]) == {"recipe.yaml", "README.md"}
    assert b"from_pretrained('me/recipe')" in hub["me/recipe"][revision]["README.md"]
    with pytest.raises(OSError, match="Repository Not Found"):
        Recipe.from_pretrained("me/missing")


def test_push_removes_the_directories_of_local_models(hub, tmp_path):
    proposers = ["model", "bm25", "org/name", {"model": str(tmp_path / "e5"), "query_prompt": "q: "}]
    Recipe().updated(miner={"guide": str(tmp_path / "guide"), "proposers": proposers}).push_to_hub("me/recipe")
    assert not any(str(tmp_path).encode() in content for content in hub["me/recipe"]["main"].values())
    proposers[-1]["model"] = "./e5"
    assert Recipe.from_pretrained("me/recipe") == Recipe().updated(miner={"guide": "./guide", "proposers": proposers})


def test_push_creates_its_branch(hub):
    Recipe().push_to_hub("me/recipe", revision="v2")
    assert (Recipe.from_pretrained("me/recipe", revision="v2"), hub["me/recipe"]["main"]) == (Recipe(), {})


def test_proposer_prompts_survive_saving(tmp_path):
    Recipe.from_pretrained("margin-window").save_pretrained(tmp_path)
    (proposer,) = Recipe.from_pretrained(tmp_path).miner.proposers
    assert (proposer.query_prompt, proposer.corpus_prompt) == ("query: ", "passage: ")


def test_push_to_a_model_repo_preserves_its_card(hub):
    hub["me/model"] = {"main": {"README.md": b"A model"}}
    Recipe().push_to_hub("me/model")
    assert hub["me/model"]["main"]["README.md"] == b"A model"
    assert set(hub["me/model"]["main"]) == {"recipe.yaml", "README.md", "RECIPE.md"}


def test_publish_recipes_uploads_every_bundled_recipe(hub):
    assert CliRunner().invoke(app, ["publish-recipes", "team"], catch_exceptions=False).exit_code == 0
    assert list(hub) == [f"team/st-hardneg-{name}" for name in BUNDLED_NAMES]
    assert Recipe.from_pretrained("team/st-hardneg-debiased") == Recipe.from_pretrained("debiased")
