"""The settings of a whole run, which are loaded and saved as one file."""

__lazy_modules__ = ["huggingface_hub", "st_hardneg.config.recipe_card", "st_hardneg.config.recipe_hub"]

import os
import re
from pathlib import Path
from typing import Any, Literal, Self

from huggingface_hub import hf_hub_download
from pydantic import Field, JsonValue, model_validator
from yaml import YAMLError

from st_hardneg.config.recipe_card import choose_card_name, render_card
from st_hardneg.config.recipe_hub import upload_recipe
from st_hardneg.config.recipe_yaml import RECIPE_FILE_NAME, dump_yaml, read_yaml
from st_hardneg.config.sections import ModelSettings, RecipeLossSettings, TrainingSettings
from st_hardneg.config.settings import MinerSettings, PromptedModel, RefreshSettings, Settings, suggest_name
from st_hardneg.files import atomic_write

FORMAT_VERSION = 1
SECTIONS = ("model", "miner", "loss", "refresh", "training")
_MODEL_SETTINGS = ("guide", "cross_encoder", "teacher")  # of the miner, besides the list `proposers`
_REPO_ID_PATTERN = r"\w[\w.\-]*/[\w.\-]+(?<!\.yaml)(?<!\.yml)"


def list_bundled_recipes() -> dict[str, Path]:
    """Return the path of each recipe that ships with the package, by name."""
    package = Path(__file__).parents[1]
    directory = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"  # a checkout
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


class RecipeSettings(Settings):
    """A recipe's data. Equality compares the `SECTIONS`, and ignores `description` and `results`."""

    format_version: Literal[1] = 1
    description: str = ""
    model: ModelSettings = ModelSettings.parse({})
    miner: MinerSettings = MinerSettings.parse({})
    loss: RecipeLossSettings = RecipeLossSettings.parse({})
    refresh: RefreshSettings | None = RefreshSettings.parse({})  # None mines once
    training: TrainingSettings = TrainingSettings.parse({})
    results: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _check_format_version(cls, values: Any) -> Any:
        version = values.get("format_version") if isinstance(values, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(f"format_version {version} is newer than {FORMAT_VERSION}. Upgrade st-hardneg.")
        return values

    @model_validator(mode="after")
    def _check_models_are_names(self) -> Self:
        optional = [(name, getattr(self.miner, name)) for name in _MODEL_SETTINGS]
        for name, value in [*(("proposers", proposer) for proposer in self.miner.proposers), *optional]:
            model = value.model if isinstance(value, PromptedModel) else value
            if not isinstance(model, str) and (model is not None or name == "proposers"):
                raise ValueError(
                    f"miner.{name} holds a {type(model).__name__}, but a recipe stores models by name. "
                    "Use the name, or pass the object to build_miner or build_callback."
                )
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RecipeSettings) and self._get_sections() == other._get_sections()

    def __hash__(self) -> int:
        return hash(self._get_sections())

    def _get_sections(self) -> tuple[Settings | None, ...]:
        return tuple(getattr(self, name) for name in SECTIONS)

    def updated(self, **changes: Any) -> Self:
        """Return a copy with `changes`, such as `miner={"seed": 1}`, merged into the sections.

        If a setting changes, outdated measurements are cleared: `results`, and a bundled recipe's `description`.
        """
        values = self.model_dump()
        for name, change in changes.items():
            values[name] = (values[name] or {}) | change if name in SECTIONS and isinstance(change, dict) else change
        recipe = self.parse(values)
        if recipe == self:
            return recipe
        cleared: dict[str, Any] = {} if "results" in changes else {"results": {}}
        bundled_descriptions = (read_yaml(path).get("description") for path in list_bundled_recipes().values())
        if recipe.description and recipe.description in bundled_descriptions:
            cleared["description"] = ""
        return recipe.model_copy(update=cleared)

    def remove_local_paths(self) -> Self:
        """Return a copy for publishing, in which each model that is a local directory is `./NAME`."""

        def shorten_path(value: Any) -> Any:
            if isinstance(value, PromptedModel):
                return value.model_copy(update={"model": shorten_path(value.model)})
            is_local = value not in (None, "model", "bm25") and (Path(value).exists() or Path(value).is_absolute())
            return f"./{Path(os.path.abspath(value)).name}" if is_local else value

        models = {name: shorten_path(getattr(self.miner, name)) for name in _MODEL_SETTINGS}
        models["proposers"] = tuple(map(shorten_path, self.miner.proposers))
        return self.model_copy(update={"miner": self.miner.model_copy(update=models)})

    @classmethod
    def from_pretrained(
        cls, source: str | Path, *, revision: str | None = None, token: str | None = None, **download_options: Any
    ) -> Self:
        """Load `source`: a bundled name, a YAML file, a directory with a recipe.yaml, or a Hub repo. No code is run.

        `revision`, `token` and `download_options` are passed to `hf_hub_download`.
        """
        bundled = list_bundled_recipes()
        path = bundled.get(source, Path(source)) if isinstance(source, str) else source
        if not path.exists() and re.fullmatch(_REPO_ID_PATTERN, str(source)):
            download_options |= {"revision": revision, "token": token}
            path = Path(hf_hub_download(str(source), RECIPE_FILE_NAME, **download_options))
        elif revision is not None:
            raise ValueError(f"revision={revision!r} is for a Hub repo, and {str(source)!r} is not one. Remove it.")
        path = path / RECIPE_FILE_NAME if path.is_dir() else path
        if not path.is_file():
            advice = f"pass a file, a Hub repo (owner/name) or a bundled name. {suggest_name(str(source), bundled)}"
            raise FileNotFoundError(f"There is no recipe {str(path)!r}: {advice}")
        try:
            if not isinstance(values := read_yaml(path), dict):
                raise ValueError(f"A recipe is a YAML mapping with the sections {', '.join(SECTIONS)}.")
            return cls.parse(values)
        except (YAMLError, ValueError) as error:
            raise ValueError(f"{source}: {error}") from None

    def to_yaml(self) -> str:
        """Return the YAML of every setting, so that a later change of a default does not change the recipe."""
        return dump_yaml(self.model_dump(mode="json"))

    def _render_card(self, source: str) -> str:
        settings_yaml = dump_yaml(self.model_dump(mode="json", include=set(SECTIONS)))
        return render_card(source, self.description, self.results, settings_yaml)

    def save_pretrained(self, path: str | Path) -> None:
        """Write recipe.yaml and a card into the directory `path`, or only the recipe if `path` ends in .yaml."""
        path = Path(path)
        files = {path: self.to_yaml()}
        if path.suffix not in (".yaml", ".yml"):
            card = self._render_card(f"./{path.absolute().name}")
            files = {path / RECIPE_FILE_NAME: files[path], path / choose_card_name(path / "README.md"): card}
        for file_path, text in files.items():
            with atomic_write(file_path) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")

    def push_to_hub(
        self, repo_id: str, *, private: bool | None = None, token: str | None = None, **commit_options: Any
    ) -> str:
        """Upload recipe.yaml and a card to `repo_id` in one commit, and return the commit's URL.

        `private` applies to a new repo, `token` overrides the stored token, and `commit_options` go to `create_commit`.
        """
        recipe = self.remove_local_paths()
        return upload_recipe(recipe.to_yaml(), recipe._render_card, repo_id, private, token, **commit_options)
