"""The data and the recipe, which the commands read before they load a model."""

__lazy_modules__ = [
    "st_hardneg.corpus.names",
    "st_hardneg.io.readers",
    "st_hardneg.io.review_sheet",
    "st_hardneg.evaluation.held_out",
    "st_hardneg.io.review",
    "st_hardneg.judges.llm",
]

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, Json, model_validator

from st_hardneg.config.recipe import SECTIONS
from st_hardneg.config.settings import Prompts
from st_hardneg.corpus.names import GRADE_COLUMN
from st_hardneg.evaluation.held_out import find_training_queries, hash_training_queries
from st_hardneg.integration.recipe import Recipe
from st_hardneg.io.readers import LoadedData, read_corpus, read_pairs
from st_hardneg.io.review import read_review
from st_hardneg.io.review_sheet import is_sheet
from st_hardneg.io.settings import HELD_OUT, ReadSettings
from st_hardneg.judges.llm import LLMJudge

if TYPE_CHECKING:  # a dataclass evaluates its annotations, which would resolve lazy imports
    from datasets import Dataset

    from st_hardneg.corpus.columns import Columns

LORA_LEARNING_RATE = 2e-4  # adapters barely change at the learning rate of full fine-tuning


class SearchSettings(Prompts, ReadSettings):
    """Options for reading the pairs and the corpus, and for prompting and loading the model."""

    corpus: str | None = Field(None, description="The documents to search. Default: those of the source.")
    trust_remote_code: bool = Field(False, description="Let --model run the custom code in its repository.")

    def read_corpus(self) -> "Dataset | None":
        options = self.model_dump(include={"text_column", "encoding", "header"})
        return read_corpus(self.corpus, **options) if self.corpus else None

    @property
    def read_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(ReadSettings.model_fields))


class InputSettings(SearchSettings):
    """`SearchSettings`, and the sources that exclude documents from the negatives."""

    exclude: str | None = Field(None, description="Documents never to use, such as a test set's passages.")
    calibration: str | None = Field(None, description="A marked review sheet, or pairs with full labels.")
    llm: str | None = Field(None, description="A language model that judges documents, by its name on the server.")
    llm_url: str | None = Field(None, description="Its OpenAI-compatible server. A key is read from OPENAI_API_KEY.")
    llm_role: Literal["calibration", "veto"] = Field("calibration", description="Judge a sample, or every negative.")
    llm_options: Json[dict[str, Any]] | None = Field(None, description="Additional request fields, as JSON.")
    llm_cache_key: str | None = Field(None, description="Reuse the verdicts that --cache-dir holds under this key.")

    @model_validator(mode="after")
    def _check_llm_options(self) -> Self:
        if self.llm is None and (
            unused := self.model_fields_set & {"llm_url", "llm_role", "llm_options", "llm_cache_key"}
        ):
            raise ValueError(f"--{min(unused).replace('_', '-')} needs --llm, the name of the model.")
        if self.llm and self.calibration and self.llm_role == "calibration":
            raise ValueError("--calibration and --llm both provide verdicts. Remove one, or add --llm-role veto.")
        return self


def load_recipe(source: str, flags: dict[str, dict[str, Any]]) -> Recipe:
    """Load the recipe `source` (a name, a path or `owner/name@revision`), and override it with `flags`."""
    name, _, revision = (source, "", "") if Path(source).exists() else source.partition("@")
    recipe = Recipe.from_pretrained(name, revision=revision or None)
    changes = {section: flags.get(section, {}) for section in SECTIONS}
    changes["model"] = flags.get("loading") or changes["model"]
    if changes["model"].get("lora_rank") and recipe.training.learning_rate == Recipe().training.learning_rate:
        changes["training"] = {"learning_rate": LORA_LEARNING_RATE} | changes["training"]
    return recipe.updated(**{section: values for section, values in changes.items() if values})


@dataclass
class Inputs:
    """The user's data and recipe."""

    settings: InputSettings
    recipe: Recipe
    pairs: "Dataset"
    columns: "Columns"
    corpus: "Dataset | None"
    exclude: "Dataset | None"
    calibration: Any = None  # a review, pairs, or a judge
    judges: tuple[Any, ...] = ()

    @classmethod
    def from_source(cls, source: str, recipe_source: str, flags: dict[str, dict[str, Any]]) -> Self:
        settings, recipe = InputSettings.parse(flags["data"]), load_recipe(recipe_source, flags)
        judge_options: dict[str, Any] = {"request_options": settings.llm_options, "cache_key": settings.llm_cache_key}
        judge = LLMJudge(settings.llm, settings.llm_url, **judge_options) if settings.llm else None
        options = settings.model_dump(include={"encoding", "header"})
        exclude = read_corpus(settings.exclude, **options) if settings.exclude else None
        metadata = recipe.miner.group_column, recipe.miner.match_column
        data = read_pairs(source, corpus=settings.read_corpus(), metadata_columns=metadata, **settings.read_options)
        inputs = cls(settings, recipe, data.pairs, data.column_roles, data.corpus, exclude)
        if judge and settings.llm_role == "calibration":
            return replace(inputs, calibration=judge)
        inputs.judges = (judge,) if judge else ()
        if settings.calibration and is_sheet(settings.calibration):
            return replace(inputs, calibration=read_review(settings.calibration))
        return replace(inputs, calibration=inputs.read_other_pairs(settings.calibration))

    def read_other_data(self, source: str, split: str | None = None, **options: Any) -> LoadedData:
        """Read `split` of `source` with the main source's column and encoding options."""
        inherited = {"anchor_column", "positive_column", "encoding", "header", "min_label", "ignore_labels"}
        inherited |= {"positive_labels", "queries"}
        options = self.settings.model_dump(include=inherited) | options
        return read_pairs(source, corpus=self.corpus if self.settings.corpus else None, split=split, **options)

    def rename_pair_columns(self, data: LoadedData) -> "Dataset":
        """Return the anchors and positives of `data`, with any grades, under the main source's column names."""
        names = dict(zip(data.column_roles.names[:2], self.columns.names, strict=False))
        grade_columns = [name for name in data.pairs.column_names if name == GRADE_COLUMN]
        return data.pairs.select_columns([*names, *grade_columns]).rename_columns(names)

    def read_other_pairs(self, source: str | None) -> "Dataset | None":
        return None if source is None else self.rename_pair_columns(self.read_other_data(source))

    def read_evaluation_data(self, source: str, eval_pairs: str | None, split: str | None) -> LoadedData | None:
        """Read `eval_pairs`, or `split` of `source`. Their corpus, if any, overrides the training corpus."""
        if eval_pairs is not None:
            data = self.read_other_data(eval_pairs, split or HELD_OUT)
            return replace(data, corpus=self.corpus if data.own_corpus is None else data.own_corpus)
        if split is None:
            return None
        options = self.settings.model_dump(include={"subset", "revision", "label_column"})
        data = self.read_other_data(source, split, **options)
        queries = data.pairs[data.column_roles.anchor][:]
        if find_training_queries(queries, hash_training_queries(self.pairs, self.columns.anchor)).all():
            raise ValueError(f"--eval-split {split} has only training queries. A file has no splits: use --eval-pairs.")
        return data

    @property
    def mining_options(self) -> dict[str, Any]:
        """The keyword arguments for the miner or the callback."""
        return {
            "exclude": self.exclude,
            "calibration": self.calibration,
            "judges": self.judges,
            "anchor_column": self.columns.anchor,
            "positive_column": self.columns.positive,
            "negative_columns": list(self.columns.negatives),
            "ignore_labels": True,  # the reader has applied them
        }
