"""Reads a small TOML, YAML or JSON file as people type and save it."""

import contextlib
import json
import math
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml
from bs4 import UnicodeDammit

from pillion.errors import NotFound, UsageError
from pillion.store import files, limits

# What copying from a web page or a chat leaves, and tabs, which YAML forbids in an indent.
_FENCE = re.compile(r"^```[a-z]*[ \t]*$", re.MULTILINE)
_LAYOUT = re.compile(r"^[ \t\xa0]+|(?<=[:=,-]) *\xa0[ \xa0]*|\xa0(?=[=:\n])", re.MULTILINE)
_TOML_NAME = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_DOTTED_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_TOML_NAME}\.){{{limits.DEPTH + 1}}}", re.MULTILINE)
_TOML_TEXT = re.compile(
    r'"{3}(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?'  # strings with escapes, on several lines or one
    r"|'{3}(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?"  # and without
    r"|#[^\n]*+",
    re.DOTALL,
)
_JSON_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_JSON_COMMENT = re.compile(rf"{_JSON_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_JSON_LAST_COMMA = re.compile(rf"{_JSON_STRING}|,(?=\s*+[\]}}])")


def read(path: Path, most_bytes: int = limits.PLUGIN_FILE_BYTES, most_values: int = limits.PLUGIN_FILE_VALUES) -> Any:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise UsageError(f"{path} has to end in .toml, .yaml, .yml or .json, which tells how to read it.")
    if not path.exists():
        raise NotFound(f"{path} does not exist. Check the path: a relative one starts in {Path.cwd()}.")
    try:
        with files.explained("read", path):
            data = limits.read(path, most_bytes)
        document = parse(_text(data), most_values)
        limits.require_modest(document, values=most_values)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        too_deep = f"it is nested more than {limits.DEPTH} levels deep"
        problem = too_deep if isinstance(error, RecursionError) else " ".join(str(error).split())
        raise UsageError(f"{path} cannot be read as {path.suffix[1:].upper()}: {problem[:500]}. Correct it.") from None
    return document


def _text(data: bytes) -> str:
    # A byte order mark decides. Without one, these are tried in turn: cp1252 is what Windows calls ANSI.
    text = data and UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup
    text = re.sub(r"\r+\n?", "\n", text or "").rstrip("\x1a")
    return _LAYOUT.sub(lambda match: match[0].replace("\xa0", " ").expandtabs(2), _FENCE.sub("", text))


def _require_distinct(keys: Iterable[Any]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"the key {key!r} is there twice")
        seen.add(key)


def _count_punctuation(bare: str, most_values: int) -> None:
    """Outside strings and comments, a value has at most one comma, one `=` and two opening brackets of its own."""
    brackets = bare.count("[") + bare.count("{")
    limits.require_count(max(bare.count(","), bare.count("="), brackets // 2), most_values)


def _toml(text: str, most_values: int) -> Any:
    _count_punctuation(_TOML_TEXT.sub("", text), most_values)
    if _LONG_DOTTED_KEY.search(text):  # tomllib takes memory by the square of its length
        raise RecursionError
    return tomllib.loads(text)


def _json(text: str, most_values: int) -> Any:
    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _require_distinct(key for key, _ in pairs)
        return dict(pairs)

    _count_punctuation(_JSON_COMMENT.sub("", text), most_values)
    for extra in (_JSON_COMMENT, _JSON_LAST_COMMA):  # editors allow both; the lines keep their numbers
        text = extra.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    return json.loads(text, object_pairs_hook=distinct)


class _Yaml(yaml.SafeLoader):
    """Numbers as in YAML 1.2, where `1e-3` is one, `010` is ten, and `1:30` is text."""

    _entries = 0

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError):  # PyYAML takes it that a value fits its tag
            raise ValueError(f"line {node.start_mark.line + 1} is no !!{node.tag.rpartition(':')[2]}") from None

    def flatten_mapping(self, node: Any) -> None:
        """Carries out `<<`, in place and once for each alias. PyYAML would keep the entries that are overridden."""
        self._entries += len(node.value)
        if self._entries > limits.CONFIG_VALUES:
            raise ValueError(f"it merges more than {limits.CONFIG_VALUES:,} values")
        _require_distinct(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        super().flatten_mapping(node)
        last = {key.value if isinstance(key, yaml.ScalarNode) else key: (key, value) for key, value in node.value}
        node.value = list(last.values())

    def construct_number(self, node: Any) -> Any:
        if ":" in node.value:
            return node.value
        if re.fullmatch(r"[-+]?[0-9][0-9_]*", node.value):
            return int(node.value.replace("_", ""))
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


_Yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9.]*[0-9]\.?[eE][-+]?[0-9]+$"), "+-.0123456789"
)
_Yaml.add_constructor("tag:yaml.org,2002:int", _Yaml.construct_number)
_Yaml.add_constructor("tag:yaml.org,2002:float", _Yaml.construct_number)


def _count_yaml(text: str, most_values: int) -> None:
    """With libyaml, which is in PyYAML's wheels and much faster than the loader."""
    count, shares = 0.0, [0.0]
    with contextlib.suppress(yaml.YAMLError):  # the loader says what is wrong
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.NodeEvent) and (count := count + shares[-1]) > most_values:
                break
            if isinstance(event, yaml.CollectionStartEvent):
                shares.append(0.5 if isinstance(event, yaml.MappingStartEvent) else 1)  # a key and its value are one
                if len(shares) > limits.JSON_DEPTH:
                    raise RecursionError
            elif isinstance(event, yaml.CollectionEndEvent):
                shares.pop()
    limits.require_count(math.ceil(count), most_values)


def _yaml(text: str, most_values: int) -> Any:
    _count_yaml(text, most_values)
    documents = [each for each in yaml.load_all(text, _Yaml) if each is not None]
    if len(documents) > 1:
        raise ValueError("it holds several documents, and has to hold one")
    return documents[0] if documents else None


_PARSERS: dict[str, Callable[[str, int], Any]] = {".toml": _toml, ".yaml": _yaml, ".yml": _yaml, ".json": _json}
"""Parsing too many values would take minutes, so each first makes a quick count, which is never too high."""
