"""Finds a field such as a `SecretStr`, for which pydantic writes a mask and not the value."""

import sys
from collections.abc import Collection, Iterator
from typing import Any

from .json import for_each_model, path_step

# What pydantic writes for a secret, unless a subclass of one of `SECRET_TYPES` chooses otherwise.
MASK = "**********"
SECRET_TYPES = ("Secret", "SecretBytes", "SecretStr")


def find_masked_secret(body: object, text: str) -> str | None:
    """Return the path of a field of *body* that is only a mask in *text*, which is its JSON."""
    # pydantic is optional. If the program has not imported its secrets, there are none.
    types = sys.modules.get("pydantic.types")
    if types is None or not (MASK in text or _has_secret_subclass(types)):
        return None
    paths: list[str] = []

    def visit(model: Any) -> None:
        dumped = model.model_dump(mode="json", by_alias=True)
        original = model.model_dump(mode="python", by_alias=True)
        paths.extend(_masked_paths(dumped, original, type(model).__name__))

    for_each_model(body, visit)
    return paths[0] if paths else None


def _has_secret_subclass(types: object) -> bool:
    for name in SECRET_TYPES:
        if (secret_type := getattr(types, name, None)) and secret_type.__subclasses__():
            return True
    return False


def _masked_paths(dumped: Any, original: Any, path: str) -> Iterator[str]:
    """Compare what a model gives as JSON with what it gives as Python, where a secret is whole."""
    if hasattr(original, "get_secret_value"):
        # The mask of an empty secret is empty, and so is its value.
        is_mask = dumped != "" and dumped in (MASK, str(original))
        if is_mask and dumped != original.get_secret_value():
            yield path
    elif isinstance(dumped, dict) and isinstance(original, dict):
        # A key that is no string is spelt differently in the two, so it is matched by its place.
        for (key, item), in_place in zip(dumped.items(), original.values(), strict=False):
            yield from _masked_paths(item, original.get(key, in_place), path + path_step(key))
    elif isinstance(dumped, list) and isinstance(original, Collection):
        for index, (item, whole) in enumerate(zip(dumped, original, strict=False)):
            yield from _masked_paths(item, whole, f"{path}[{index}]")
