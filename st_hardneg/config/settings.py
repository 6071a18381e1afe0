"""Each setting, declared once, for the miner, the loss, the callback, recipes and the command line."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

MAX_NEGATIVES = 1024  # per row; each negative is a column of the dataset
_UPSTREAM_EQUIVALENTS = {  # by argument of sentence-transformers' `mine_hard_negatives`
    "relative_margin": "alpha = 1 − relative_margin",
    "range_min": "rank_window = (range_min, range_max)",
    "range_max": "rank_window = (range_min, range_max)",
    "sampling_strategy": "sampling",
    "use_faiss": "engine = 'faiss'",
    "cache_folder": "cache_dir",
    "verbose": "show_progress_bar",
}


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Number = BeforeValidator(_reject_bool)
Count = Annotated[int, Field(ge=1), Number]
Index = Annotated[int, Field(ge=0), Number]
Fraction = Annotated[float, Field(gt=0, le=1), Number]
Prior = Annotated[float, Field(ge=0, lt=1), Number]
Weight = Annotated[float, Field(ge=0), Number]
Score = Annotated[float, Number]
Positive = Annotated[float, Field(gt=0), Number]


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests which of `valid_names` the unknown `name` means."""
    valid_names = list(valid_names)
    if _UPSTREAM_EQUIVALENTS.get(name, "?").split()[0] in valid_names:
        return f"Here that is {_UPSTREAM_EQUIVALENTS[name]}."
    matches = difflib.get_close_matches(name, valid_names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from {', '.join(valid_names)}."


def check_keyword_names[**P](function: Callable[P, None]) -> Callable[P, None]:
    """Decorate the method `function`, so that an unknown keyword raises a `ValueError` with the closest name."""
    parameters = inspect.signature(function).parameters

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        for name in kwargs.keys() - parameters.keys():
            raise ValueError(f"Unknown setting {name!r}. {suggest_name(name, list(parameters)[1:])}")
        function(*args, **kwargs)

    return wrapper


def compute_margin_threshold(positive: Any, alpha: float) -> Any:
    """Return the highest score that `alpha` allows a negative. Unlike `alpha * positive`, it is valid below zero."""
    return positive - (1 - alpha) * abs(positive)


class Settings(BaseModel):
    """Frozen, validated settings whose errors name the value and the cause."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_setting_names(cls, values: Any) -> Any:
        for name in values if isinstance(values, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(f"Unknown setting {name!r}. {suggest_name(str(name), cls.model_fields)}")
        return values

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validate the mapping `values`. Raise a `ValueError` with one line per invalid setting."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ValueError(_format_validation_error(error, values)) from None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Parse the entries of `arguments` that are settings of this class."""
        return cls.parse({name: arguments[name] for name in cls.model_fields})

    @classmethod
    def split_arguments(cls, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Split `arguments`, a constructor's `locals()`, into the settings and the other arguments."""
        other_names = arguments.keys() - {"self", "__class__", *cls.model_fields}
        return cls.from_arguments(arguments), {name: arguments[name] for name in other_names}


def _format_validation_error(error: ValidationError, values: Any) -> str:
    """Group the errors by setting. Pydantic reports each branch of a union separately, under its type's name."""
    causes: dict[str, list[str]] = {}
    for detail in error.errors():
        path, value = [], values
        for key in detail["loc"]:
            if isinstance(value, dict) and key in value:
                path.append(str(key))
                value = value[key]
        subject = ".".join(path) + ("" if isinstance(value, dict) else f"={value!r:.80}")
        causes.setdefault(subject, []).append(detail["msg"].removeprefix("Value error, "))
    joined = {subject: ", or ".join(dict.fromkeys(messages)) for subject, messages in causes.items()}
    return "\n".join(f"{subject}: {message}" if subject else message for subject, message in joined.items())


class Prompts(Settings):
    """Prompts that override those stored with a model."""

    query_prompt: str | None = Field(None, description="Prefix of each query; overrides the model's prompt.")
    corpus_prompt: str | None = Field(None, description="Prefix of each document; overrides the model's prompt.")
    query_prompt_name: str | None = Field(None, description="Name of the model's prompt for queries.")
    corpus_prompt_name: str | None = Field(None, description="Name of the model's prompt for documents.")


NO_PROMPTS = Prompts.parse({})


class PromptedModel(Prompts):
    """A proposer, a guide or a teacher with prompts that are not stored with the model."""

    model: Any = Field(description="The model, or its name.")


def is_vector_mapping(value: Any) -> bool:
    """Return whether `value` is a mapping from texts to their vectors."""
    first = next(iter(value.values()), None) if isinstance(value, Mapping) else None
    return isinstance(first, list | tuple) or hasattr(first, "shape")


def parse_prompted_model(value: Any) -> Any:
    """Parse `value` as a `PromptedModel` if it is a mapping of settings, else return it unchanged."""
    return PromptedModel.parse(dict(value)) if isinstance(value, Mapping) and not is_vector_mapping(value) else value


def wrap_in_list(value: Any) -> Any:
    """Return `value` if it is a list or a tuple, else `[value]`."""
    return value if isinstance(value, list | tuple) else [value]


OptionalModel = Annotated[Any, BeforeValidator(parse_prompted_model)]
Proposers = Annotated[tuple[OptionalModel, ...], BeforeValidator(wrap_in_list)]


class MinerSettings(Settings):
    """Settings of retrieval, filtering and sampling."""

    num_negatives: Index = Field(4, le=MAX_NEGATIVES, description="Number of negatives to mine per row.")
    mine_from: Literal["auto", "pairs", "corpus"] = Field(
        "auto", description="Pool of negatives: 'pairs', 'corpus', or 'auto' (the pairs, where they suffice)."
    )
    random_negatives: Index | None = Field(
        None, description="How many negatives to sample from the whole corpus. Default: half for a reranker, else 0."
    )
    rank_window: Literal["auto"] | tuple[Index, Index] = Field(
        "auto", description="Ranks to sample from: 'auto', or lo,hi (zero-based, half-open, positives not counted)."
    )
    alpha: Fraction | None = Field(None, description="Reject scores above this fraction of the positive's score.")
    absolute_margin: Score | None = Field(None, description="Reject scores above the positive's minus this margin.")
    max_score: Score | None = Field(None, description="Reject candidates that score above this value.")
    min_score: Score | None = Field(None, description="Reject candidates that score below this value.")
    sampling: Literal["random", "top"] = Field("random", description="Sample at random, or in rank order.")
    seed: Index = Field(0, lt=2**32, description="Random seed of the sampling.")
    proposers: Proposers = Field(
        ("model",), min_length=1, description="Retrievers: 'model', 'bm25' or another model. Several are fused."
    )
    guide: OptionalModel = Field(
        None, description="A frozen model that vetoes candidates it scores above the positive."
    )
    cross_encoder: Any = Field(None, description="A cross-encoder that vetoes candidates it scores above the positive.")
    teacher: OptionalModel = Field(
        None, description="A model that scores each row's documents, as labels for a distillation loss."
    )
    veto_overlap: bool = Field(True, description="Veto chunks that overlap, contain or lie within a positive.")
    near_duplicates: Fraction | None = Field(None, description="Veto texts with this Jaccard similarity to a positive.")
    group_column: str | None = Field(None, description="Exclude documents that match a positive in this column.")
    match_column: str | None = Field(None, description="Mine only documents that match a positive in this column.")
    calibration_budget: Count = Field(200, le=100_000, description="Maximum number of `calibration` verdicts.")
    judge_budget: Count | None = Field(None, description="Maximum number of calls to the functions in `judges`.")
    judge_concurrency: Count = Field(16, le=1024, description="Maximum concurrent calls to an `async` judge.")
    engine: Literal["auto", "exact", "faiss"] = Field("auto", description="Search engine; 'auto' selects by size.")
    batch_size: Count = Field(32, description="Texts per encoding batch; a packed batch has 2,048 tokens per text.")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        count = f"num_negatives={self.num_negatives}"
        if self.rank_window != "auto" and self.rank_window[1] - self.rank_window[0] < self.num_negatives:
            raise ValueError(f"{count} is more than rank_window={self.rank_window} holds. Widen it, or mine fewer.")
        if not self.num_negatives and self.teacher is None:
            raise ValueError("num_negatives=0 mines nothing. Use 1 or more, or pass a teacher to score the rows.")
        if self.random_negatives and self.random_negatives >= self.num_negatives:
            raise ValueError(f"random_negatives={self.random_negatives} leaves no hard one among {count}. Lower it.")
        if self.min_score is not None and self.max_score is not None and self.min_score > self.max_score:
            raise ValueError(f"min_score={self.min_score} is above max_score={self.max_score}, so no score can pass.")
        return self


class LossSettings(Settings):
    """Settings that the denoised loss adds to upstream's loss."""

    alpha: Literal["auto"] | Fraction | None = Field(
        "auto", description="Mask a row's hard negatives that score above this fraction of its positive's score."
    )
    in_batch: bool = Field(True, description="Use the other rows' documents as negatives.")
    debias: Prior | tuple[Prior, Prior] | None = Field(
        None, description="False negative rate τ⁺: one prior, or a pair for (in-batch, hard) negatives."
    )
    beta: Weight = Field(0.0, description="Weight each negative by exp(β × similarity).")
    suspect_weight: Weight = Field(0.4, description="Loss weight of the suspects that become pseudo-positives.")


class RefreshSettings(Settings):
    """Settings of the callback's refresh."""

    every: Literal["epoch", "auto"] | Count | None = Field(
        None, description="'epoch', a number of steps, or 'auto' (when stale). Default: 1 to 3 times per epoch."
    )
    start: Index = Field(0, description="Number of training steps before the first mining round.")
    existing: Literal["keep", "replace"] = Field("keep", description="Keep or replace the dataset's negatives.")
    min_overlap: Fraction = Field(
        0.8, description="With every='auto', refresh when the probe's overlap falls below this."
    )
    reencode: Fraction = Field(
        1.0, description="Fraction of texts that a refresh encodes; the rest are drift-corrected."
    )
    asynchronous: bool = Field(False, description="Refresh from a snapshot of the weights while training continues.")


class CallbackSettings(MinerSettings, RefreshSettings):
    """The callback's settings: those of the miner and of the refresh."""
