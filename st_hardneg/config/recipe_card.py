"""The Markdown card that is saved and uploaded with a recipe."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, RepoCard

_CARD_TAG = "st-hardneg-recipe"
_TEMPLATE_PATH = Path(__file__).with_name("recipe_card.md.jinja")


def render_card(source: str, description: str, results: dict[str, Any], settings_yaml: str) -> str:
    """Return the card of the recipe that `Recipe.from_pretrained(source)` loads."""
    card_data = ModelCardData(library_name="st-hardneg", tags=[_CARD_TAG, "sentence-transformers"])
    rows = [(_format_table_value(name), _format_table_value(value)) for name, value in results.items()]
    variables = {"title": Path(source).name, "source": source, "source_literal": repr(source), "rows": rows}
    variables |= {"description": description.strip(), "settings_yaml": settings_yaml}
    return str(RepoCard.from_template(card_data, str(_TEMPLATE_PATH), None, **variables))


def choose_card_name(readme_path: Path | None) -> str:
    """Return README.md, or RECIPE.md if `readme_path` is another card, which must not be overwritten."""
    is_other_card = readme_path and readme_path.is_file() and _CARD_TAG.encode() not in readme_path.read_bytes()
    return "RECIPE.md" if is_other_card else "README.md"


def _format_table_value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return " ".join(text.split()).replace("|", "\\|")
