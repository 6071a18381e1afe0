"""The prompts and router tasks of queries and documents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sentence_transformers.base.modules import Router
from torch import nn

from st_hardneg.config.settings import NO_PROMPTS, Prompts, suggest_name
from st_hardneg.upstream.models import unwrap_compiled


@dataclass(frozen=True)
class InputFormat:
    """The prompt that is prepended to a text, and the task by which a `Router` dispatches it."""

    prompt: str | None = None
    task: str | None = None


def get_default_formats(model: Any, overrides: Prompts = NO_PROMPTS) -> tuple[InputFormat, InputFormat]:
    """Return the formats that `encode_query` and `encode_document` of `model` use, with `overrides` applied."""

    def get_prompt(text: str | None, name: str | None, *default_names: str) -> str | None:
        if text is not None:
            return text
        if name is not None and name not in model.prompts:
            raise ValueError(f"The model has no prompt named {name!r}. {suggest_name(name, model.prompts)}")
        name = name or next((name for name in default_names if name in model.prompts), model.default_prompt_name)
        return model.prompts.get(name) or None

    query = get_prompt(overrides.query_prompt, overrides.query_prompt_name, "query")
    document = get_prompt(overrides.corpus_prompt, overrides.corpus_prompt_name, "document", "passage", "corpus")
    return InputFormat(query, "query"), InputFormat(document, "document")


def get_input_modules(model: nn.Module) -> dict[str | None, Any]:
    """Return the input module of each task of `model`. Without a router, the only task is None."""
    first = next(unwrap_compiled(model).children())
    return {task: route[0] for task, route in first.sub_modules.items()} if isinstance(first, Router) else {None: first}


def build_prompt_arguments(
    model: nn.Module, columns: Sequence[str], query: InputFormat, document: InputFormat
) -> dict[str, dict[str, Any]]:
    """Return `prompts` and `router_mapping` with the format `query` for `columns[0]` and `document` for the rest."""
    formats = dict.fromkeys(columns, document) | {columns[0]: query}
    has_router = any(isinstance(module, Router) for module in model.children())
    return {
        "prompts": {name: format.prompt for name, format in formats.items() if format.prompt},
        "router_mapping": {name: format.task for name, format in formats.items() if has_router},
    }
