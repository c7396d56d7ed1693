"""Reads a YAML policy file into settings, with errors that name the line."""

from __future__ import annotations

import difflib
import glob
import json
import os
import stat
from collections.abc import Iterator
from typing import Any

import yaml

from pilotcg.errors import Invalid
from pilotcg.policy.keys import DEFAULTS, parse_value
from pilotcg.wire.documents import Settings, Value

MAX_BYTES = 1024 * 1024
MAX_NODES = 5000
MAX_DEPTH = 8
_SECTIONS = {key.split(".")[0] for key in DEFAULTS if "." in key}


class _Mistake(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


def load(path: str | None) -> Settings:
    """The keys that the file sets. No file means no keys."""
    if path is None:
        return {}
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            os.set_blocking(file.fileno(), True)  # opening a FIFO must not hang, but <(command) must work
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot read the policy file {path}: {error.strerror}. Check the path") from None
    return parse(data, path)


def sites_files(path: str) -> list[str]:
    """A site's policy, and its drop-ins in the order of their names: for site.yaml, those in site.d."""
    beside = glob.glob(glob.escape(os.path.splitext(path)[0]) + ".d/*")
    return [path, *sorted(each for each in beside if each.endswith((".yaml", ".yml")))]


def load_all(paths: list[str]) -> Settings:
    """A later file's key replaces an earlier one's, but the lists under `site` are joined."""
    settings: dict[str, Any] = {}
    for key, value in (item for path in paths for item in load(path).items()):
        settings[key] = [*settings.get(key, ()), *(value or ())] if key.startswith("site.") else value
    return settings


def require_root_control(path: str) -> None:
    """Refuse a file that anyone but root could change or replace."""
    for entry in dict.fromkeys(_lineage(os.path.abspath(path)) + _lineage(os.path.realpath(path))):
        try:
            status = os.lstat(entry)
        except OSError as error:
            raise Invalid(f"cannot read {path}: {error.strerror}. Check the path") from None
        # In a sticky directory nobody can replace root's entries, and a link's own mode means nothing.
        sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
        if status.st_uid != 0 or (status.st_mode & 0o022 and not sticky and not stat.S_ISLNK(status.st_mode)):
            raise Invalid(
                f"refusing {path}: users other than root can write {entry}. "
                f"Run: chown -h root {entry}; chmod go-w {entry}"
            )


def _lineage(path: str) -> list[str]:
    return [path] if path == "/" else [path, *_lineage(os.path.dirname(path))]


def parse(data: bytes, path: str) -> Settings:
    if len(data) > MAX_BYTES:
        raise Invalid(f"{path} is over 1 MiB, which no policy needs. Check that it is the right file")
    try:
        root = _compose(_decode(data))
        _merge_keys(root, set())
        return {} if root is None or _is_null(root) else dict(_entries(root, ""))
    except _Mistake as mistake:
        raise Invalid(f"{path}, line {mistake.line}: {mistake.message}") from None


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data)).replace("\N{NO-BREAK SPACE}", " ")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _Mistake(line, "this is not UTF-8 text. Save the file as UTF-8") from None


def _compose(text: str) -> yaml.Node | None:
    """Nodes, not objects: an alias stays a reference, so a bomb of them is never expanded."""
    try:
        depth = 0
        for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if count > MAX_NODES or depth > MAX_DEPTH:
                message = "this is far larger or deeper than a policy. Check that it is the right file"
                raise _Mistake(event.start_mark.line + 1 if event.start_mark else 1, message)
        node: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _Mistake(
            line,
            f"this is not valid YAML ({error.problem}). Indent with spaces, write `key: value`, "
            "and put single quotes around a value with @, * or `: ` in it",
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _Mistake(line, "it holds a control character. Remove it") from None
    return node


def _merge_keys(node: yaml.Node | None, seen: set[int]) -> None:
    """Applies YAML's `<<` to each node once. PyYAML's own way would expand a bomb of aliases."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in seen:
        return
    seen.add(id(node))
    for child in node.value:
        _merge_keys(child[1] if isinstance(child, tuple) else child, seen)
    if isinstance(node, yaml.MappingNode):
        merged = [value for key, value in node.value if key.tag.endswith(":merge")]
        pairs = [pair for pair in node.value if not pair[0].tag.endswith(":merge")]
        for source in (
            each for v in merged for each in (v.value if isinstance(v, yaml.SequenceNode) else [v])
        ):
            if not isinstance(source, yaml.MappingNode):
                raise _Mistake(source.start_mark.line + 1, "`<<` needs an alias of `key: value` lines")
            taken = {str(key.value) for key, _ in pairs if isinstance(key, yaml.ScalarNode)}
            pairs += [
                p for p in source.value if isinstance(p[0], yaml.ScalarNode) and p[0].value not in taken
            ]
        node.value = pairs


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _entries(node: yaml.Node, prefix: str) -> Iterator[tuple[str, Value]]:
    if not isinstance(node, yaml.MappingNode):
        example = next(key for key in DEFAULTS if key.startswith(prefix))[len(prefix) :]
        what = prefix.rstrip(".") or "a policy"
        raise _Mistake(node.start_mark.line + 1, f"{what} holds `key: value` lines, such as `{example}: ...`")
    seen: dict[str, int] = {}
    for key_node, value_node in node.value:
        line = key_node.start_mark.line + 1
        name = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
        key = prefix + name
        if key in seen:
            raise _Mistake(line, f"{key} is a duplicate: line {seen[key]} sets it too. Keep one of the two")
        seen[key] = line
        if key in _SECTIONS:
            if not _is_null(value_node):
                yield from _entries(value_node, key + ".")
        elif key in DEFAULTS and "." not in name:
            try:
                value = _groups(value_node) if key == "site.groups" else _value(value_node)
                parse_value(key, value)
            except Invalid as error:
                raise _Mistake(line, f"{key}: {error}") from None
            yield key, value
        else:
            raise _Mistake(line, f"unknown key {key[:80]!r}. Did you mean {_nearest(key[:80])}?")


def _value(node: yaml.Node) -> Value:
    if isinstance(node, yaml.ScalarNode):
        return None if _is_null(node) else str(node.value)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [str(item.value) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _files(node)
    raise Invalid("nested values are not allowed here. Give one value, or a flat list")


def _files(node: yaml.MappingNode) -> Value:
    """A list stands for several lines of one file."""
    files: dict[str, str] = {}
    for name, value in node.value:
        lines = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(part, yaml.ScalarNode) for part in (name, *lines)):
            raise Invalid("nested values are not allowed here. Give one value, or a flat list")
        if name.value in files:
            raise Invalid(f"{name.value[:80]!r} is given twice. Give it once, with a list of its lines")
        files[name.value] = "\n".join(line.value.strip() for line in lines)
    return files


def _groups(node: yaml.Node) -> Value:
    """Each group as settings of its own, with its `users` as site.users."""
    is_list = isinstance(node, yaml.SequenceNode)
    if not (is_list and all(isinstance(item, yaml.MappingNode) for item in node.value)):
        return _value(node)
    groups: list[dict[str, Any]] = []
    for item in node.value:
        if any(name.value == "site" for name, _ in item.value):
            raise _Mistake(item.start_mark.line + 1, "a group has no `site` of its own. Give it `users`")
        users = yaml.MappingNode("", [pair for pair in item.value if pair[0].value == "users"])
        others = yaml.MappingNode("", [pair for pair in item.value if pair[0].value != "users"])
        groups.append(dict([*_entries(users, "site."), *_entries(others, "")]))
    return groups


def _nearest(key: str) -> str:
    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key.lower(), known).ratio()
        last_word = difflib.SequenceMatcher(None, key.lower().split(".")[-1], known.split(".")[-1]).ratio()
        return whole + 2 * last_word

    section, _, name = max([*DEFAULTS, *sorted(_SECTIONS)], key=likeness).rpartition(".")
    return f"{name!r}, indented under `{section}:`" if section else repr(name)
