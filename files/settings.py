"""Flat YAML files of settings."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .reading import FileError, read_text

_MAX_BYTES = 64 << 10


def read_settings(path: Path, types: Mapping[str, Any]) -> dict[str, Any]:
    """Each value is read as its key's type: int, float, or else text. A null is left out.

    YAML's own guesses are not used, since they make `1e-3` text and `010` eight.
    """
    import yaml

    text = read_text(path, _MAX_BYTES).expandtabs()
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise FileError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise FileError(f"{path} must have lines of the form `key: value`")
    settings, seen = {}, set()
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not (isinstance(key, yaml.ScalarNode) and key.value in types):
            name = key.value if isinstance(key, yaml.ScalarNode) else "?"
            raise FileError(f"{where}: unknown key {name!r}; {_suggestion(name, types)}")
        if key.value in seen:
            raise FileError(f"{where}: {key.value} is given twice")
        if not isinstance(node, yaml.ScalarNode):
            raise FileError(f"{where}: {key.value} takes a single value")
        seen.add(key.value)
        if not node.tag.endswith(":null"):
            settings[key.value] = _typed(node.value, types[key.value], f"{where}: {key.value}")
    return settings


def _suggestion(name: str, known: Mapping[str, Any]) -> str:
    words = name.lower().replace("-", "_").split("_")
    initials = "".join(word[:1] for word in words)  # learning_rate is lr
    close = (
        [initials] if initials in known else difflib.get_close_matches("_".join(words), known, 1)
    )
    return f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"


def _typed(text: str, type_: Any, what: str) -> Any:
    if type_ not in (int, float):
        return text
    try:
        number = float(text)
    except ValueError:
        raise FileError(f"{what} must be a number, not {text[:40]!r}") from None
    return int(number) if type_ is int and number.is_integer() else number
