"""Reading and writing a recipe's YAML, within limits on its size and depth."""

from pathlib import Path
from typing import Any

import yaml

RECIPE_FILE_NAME = "recipe.yaml"
MAX_RECIPE_BYTES = 65_536  # a recipe with every setting has about 2 kB
MAX_NESTING = 16  # the parser is recursive


class _RecipeLoader(yaml.SafeLoader):
    """Rejects aliases, which can expand exponentially, and duplicate keys, of which YAML keeps only the last."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise ValueError("A recipe may not use YAML aliases (*name). Replace each alias with its value.")
        if self.depth >= MAX_NESTING:
            raise ValueError(f"A recipe may nest {MAX_NESTING} levels deep. Flatten it.")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        keys = [key.value for key, _ in node.value] if isinstance(node, yaml.MappingNode) else []
        if duplicates := [key for key_index, key in enumerate(keys) if key in keys[:key_index]]:
            raise ValueError(f"The key {duplicates[0]!r} occurs twice. Remove one.")
        return node


_RecipeLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # dates stay strings


def read_yaml(path: Path) -> Any:
    """Parse the file `path` without running any code."""
    _check_size(path.stat().st_size)
    return yaml.load(path.read_bytes(), _RecipeLoader)


def dump_yaml(values: dict[str, Any]) -> str:
    """Serialize `values` in their order. Raise `ValueError` if the text is too large for `read_yaml`."""
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    _check_size(len(text.encode()))
    return text


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_RECIPE_BYTES:
        raise ValueError(f"The recipe has {byte_count:,} bytes; the limit is {MAX_RECIPE_BYTES:,}. Check the path.")
