"""The policy's keys, with their defaults and ranges."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Mapping
from typing import Any, Final, Literal, Union

import attrs

from pilotcg.base.units import parse_duration, parse_integer, parse_number, parse_size
from pilotcg.errors import Invalid
from pilotcg.policy.prior import Prior
from pilotcg.policy.prior import parse as prior_from_text
from pilotcg.wire.documents import Factors, JobHooks, OnFailure, OnMemoryLimit, Settings, Value

AUTO: Final = "auto"
Factor = Union[float, Literal["auto"]]
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.swap.max", "memory.oom.group")
GUARDED_FILES = (*_MEMORY_LIMITS, "cpuset.cpus.partition", "cpuset.cpus.exclusive")
_FILES_WITH_KEYS = (*_MEMORY_LIMITS, "pids.max", "cpu.weight")
_CPU_PERIOD = 100_000
_IO_MAX, _IO_WEIGHT = r"\d+:\d+( +[rw](bps|iops)=(\d+|max))+", r"((default|\d+:\d+) +)?([1-9]\d{0,3}|10000)"
_LINE_FORMS = {
    "io.max": (_IO_MAX, "a device and its caps, such as `8:0 wbps=1048576 riops=200`"),
    "io.weight": (_IO_WEIGHT, "a number from 1 to 10000, or a device and one"),
}


def _one(parse: Callable[[str], object], *, nullable: bool = False) -> Callable[[Value], object]:
    def parse_one(value: Value) -> object:
        if value is None and nullable:
            return None
        if not isinstance(value, str):
            raise Invalid("it needs one value. Give one, or remove the key to get the default")
        return parse(value)

    return parse_one


def _many(check: Callable[[str], None]) -> Callable[[Value], object]:
    def parse_many(value: Value) -> tuple[str, ...]:
        if isinstance(value, str):
            raise Invalid(f"it needs a list. Write [{value}]")
        items = tuple(item for item in value or () if isinstance(item, str))
        if isinstance(value, dict) or len(items) != len(value or ()):
            raise Invalid("nested values are not allowed here. Give a flat list")
        for item in items:
            check(item)
        return items

    return parse_many


def _number(lowest: float, highest: float) -> Callable[[Value], object]:
    return _one(lambda text: parse_number(text, lowest, highest))


def _choice(*choices: str) -> Callable[[Value], object]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise Invalid(f"{text!r} is not a choice. Write {' or '.join(choices)}")
        return text.lower()

    return _one(parse)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise Invalid(f"{text!r} is not a choice. Write true or false")
    return text.lower() in ("true", "yes", "on")


def _factor(text: str) -> Factor:
    try:
        return AUTO if text.strip().lower() == "auto" else parse_number(text, 1, 100)
    except Invalid as error:
        raise Invalid(f"{error}, or auto") from None


def _version(text: str) -> int:
    if text != "1":
        raise Invalid(f"this pilotcg reads version 1, not {text!r}. Write 1, or upgrade pilotcg")
    return 1


def _positive_duration(text: str) -> float:
    if (seconds := parse_duration(text)) == 0:
        raise Invalid(f"{text!r} is no time at all. Give a duration above zero, such as 10s")
    return seconds


def _expression(text: str) -> str:
    """Check what can be checked without HTCondor. `config check` and `htcondor configure` ask HTCondor about the rest."""
    bare = re.sub(r'"(?:\\"|[^"])*"', "0", text).strip()
    is_balanced = all(bare.count(opening) == bare.count(closing) for opening, closing in zip("([{", ")]}"))
    if not (is_balanced and re.fullmatch(r'[^"$]{0,2000}[\w)\]}]', bare)) or len(text) > 2000:
        raise Invalid(
            f"{text[:200]!r} is not one whole ClassAd expression of at most 2000 characters. "
            'Write one such as ifThenElse(Owner == "production", 10, 0)'
        )
    return text.strip()


def _attribute(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w{0,63}", text, re.ASCII):
        raise Invalid(f"{text[:80]!r} is not the name of a job attribute. Write one such as CMS_TaskType")
    return text


def _check_writable(pattern: str) -> None:
    if pattern.split(".")[0] == "cgroup":
        raise Invalid(f"{pattern!r} would let a payload leave its cgroup. Remove it")
    if not re.fullmatch(r"[\w.*?\[\]!-]{1,64}", pattern, re.ASCII):
        raise Invalid(f"{pattern!r} is not a cgroup file, glob or controller. Write cpu.weight, io.* or cpu")


def _check_user(user: str) -> None:
    if not re.fullmatch(r"@?[^\s:/*\0]+", user):
        raise Invalid(f"{user!r} is not a user. Write a name, a uid or @group")


def _check_slot(pattern: str) -> None:
    if not pattern.startswith("/") or ".." in pattern.split("/"):
        raise Invalid(f"{pattern!r} is not an absolute cgroup path. `pilotcg doctor` in a job suggests one")


def file_value(file: str, text: str, cpus: float) -> str:
    """What to write for an entry of payload.files. In cpu.max, `1.5 cores` is that many times the payload's own."""
    if file in _LINE_FORMS:
        form, example = _LINE_FORMS[file]
        if not all(re.fullmatch(form, line.strip()) for line in text.splitlines() or [""]):
            raise Invalid(f"{text!r} is no {file}. Write {example}")
    if file != "cpu.max" or re.fullmatch(r"(max|[1-9]\d{3,})( [1-9]\d{3,})?", text):
        return text
    if not (match := re.fullmatch(r"(\S*?)\s*cores", text)):
        forms = "`cores`, `1.5 cores`, or microseconds such as `200000 100000`"
        raise Invalid(f"{text!r} is no cpu.max. Write {forms}")
    return f"{max(1000, round(parse_number(match[1] or '1', 0.01, 1000) * cpus * _CPU_PERIOD))} {_CPU_PERIOD}"


def _files(value: Value) -> tuple[tuple[str, str], ...]:
    if value is not None and not isinstance(value, dict):
        raise Invalid("it needs `file: value` lines, such as `cpu.max: cores`")
    for file, text in (value or {}).items():
        is_a_file = re.fullmatch(r"[a-z]+(\.\w+)+", file, re.ASCII)
        if not is_a_file or file.startswith("cgroup.") or file in _FILES_WITH_KEYS:
            examples = "cpu.max, io.max or io.weight"
            raise Invalid(f"{file!r} is no cgroup file that can be set here. Give one such as {examples}")
        file_value(file, text, 1)
    return tuple((value or {}).items())


def _groups(value: Value) -> tuple[Settings, ...]:
    groups: list[Settings] = [dict(group) for group in value or () if isinstance(group, dict)]
    if len(groups) != len(value or ()) or not all(group.get("site.users") for group in groups):
        raise Invalid("it needs a list in which each entry has `users`, and the keys that differ for them")
    return tuple(groups)


def _key(name: str, default: Value, parse: Callable[[Value], object]) -> Any:
    return attrs.field(default=parse(default), metadata={"key": name, "default": default, "parse": parse})


@attrs.frozen
class Policy:
    version: int = _key("version", "1", _one(_version))
    observe: bool = _key("observe", "false", _one(_boolean))
    overbook: Factor = _key("pool.overbook", "1.0", _one(_factor))
    overbook_max: float = _key("pool.overbook_max", "6.0", _number(1, 100))
    overbook_cpus: Factor | None = _key("pool.overbook_cpus", None, _one(_factor, nullable=True))
    overbook_cpus_max: float = _key("pool.overbook_cpus_max", "4.0", _number(1, 100))
    slowdown_max: float = _key("pool.slowdown_max", "1.1", _number(1, 100))
    loss_max: float = _key("pool.loss_max", "0.02", _number(0, 1))
    prior: Prior | None = _key("pool.prior", None, prior_from_text)
    on_shortage: Literal["evict", "pause"] = _key("pool.on_shortage", "evict", _choice("evict", "pause"))
    pause_max: float = _key("pool.pause_max", "30m", _one(_positive_duration))
    burst: float = _key("pool.burst", "1.0", _number(1, 100))
    reserve: int | None = _key(
        "pool.reserve", "auto", _one(lambda t: None if t.lower() == "auto" else parse_size(t))
    )
    memory_max: int | None = _key("payload.memory_max", None, _one(parse_size, nullable=True))
    headroom: float = _key("payload.headroom", "1.0", _number(1, 100))
    strict: bool = _key("payload.strict", "true", _one(_boolean))
    swap_max: int = _key("payload.swap_max", "0", _one(lambda text: parse_size(text, allow_zero=True)))
    pids_max: int | None = _key(
        "payload.pids_max", None, _one(lambda text: parse_integer(text, 1, 4_194_304), nullable=True)
    )
    oom_group: bool = _key("payload.oom_group", "true", _one(_boolean))
    files: tuple[tuple[str, str], ...] = _key("payload.files", {}, _files)
    linger: float | None = _key("payload.linger", "5s", _one(parse_duration))
    linger_max: float = _key("payload.linger_max", "2m", _one(parse_duration))
    seal: bool = _key("payload.seal", "false", _one(_boolean))
    warn_at: float = _key("warning.at", "0.9", _number(0.1, 0.99))
    grace: float = _key("warning.grace", "10s", _one(parse_duration))
    stall_after: float = _key("stall.after", "5m", _one(_positive_duration))
    stall_action: Literal["report", "kill"] = _key("stall.action", "report", _choice("report", "kill"))
    user_writable: tuple[str, ...] = _key("user_writable", ["cpu.weight"], _many(_check_writable))
    on_failure: OnFailure = _key("on_failure", "refuse", _choice("refuse", "run_unmanaged"))
    on_memory_limit: OnMemoryLimit = _key("htcondor.on_memory_limit", "hold", _choice("hold", "finish"))
    priority: str | None = _key("htcondor.priority", None, _one(_expression, nullable=True))
    job_headroom: str | None = _key("htcondor.headroom", None, _one(_expression, nullable=True))
    kind: str | None = _key("htcondor.kind", None, _one(_attribute, nullable=True))
    job_hooks: JobHooks = _key("htcondor.job_hooks", "contained", _choice("contained", "anywhere", "never"))
    site_users: tuple[str, ...] = _key("site.users", [], _many(_check_user))
    site_slots: tuple[str, ...] = _key("site.slots", [], _many(_check_slot))
    site_groups: tuple[Settings, ...] = _key("site.groups", [], _groups)

    @property
    def most_overbook(self) -> float:
        return self.overbook_max if self.overbook == AUTO else self.overbook

    @property
    def sure_overbook(self) -> float:
        """The factor that holds whatever is learnt."""
        return 1.0 if self.overbook == AUTO else self.overbook

    @property
    def most_overbook_cpus(self) -> float | None:
        """None: cores are not booked, and the pilot decides for itself how many payloads share them."""
        return self.overbook_cpus_max if self.overbook_cpus == AUTO else self.overbook_cpus

    @property
    def learns_memory(self) -> bool:
        return self.overbook == AUTO

    @property
    def learns_cpus(self) -> bool:
        return self.overbook_cpus == AUTO

    @property
    def is_learning(self) -> bool:
        return self.learns_memory or self.learns_cpus

    @property
    def job_expressions(self) -> dict[str, str]:
        written = {"htcondor.priority": self.priority, "htcondor.headroom": self.job_headroom}
        return {key: text for key, text in written.items() if text}

    @property
    def factors(self) -> Factors:
        factors = (1, 1) if self.observe else (self.overbook, self.overbook_cpus or 1)
        memory, cpus = (factor if isinstance(factor, str) else f"{factor:g}" for factor in factors)
        return {"observing": self.observe, "overbook": memory, "overbook_cpus": cpus}

    @classmethod
    def of(cls, settings: Mapping[str, Value]) -> Policy:
        values: dict[str, Any] = {}
        for key, value in settings.items():
            try:
                parsed = parse_value(key, value)
            except Invalid as error:
                raise Invalid(f"{key}: {error}") from None
            values[_FIELDS[key].name] = parsed
        if values.get("observe"):  # nothing may come between a job and its start
            values.update(on_failure="run_unmanaged", seal=False)
        return cls(**values)

    def user_may_write(self, file: str) -> bool:
        """Whether a payload's cgroup file belongs to the pilot's user."""
        if file.startswith("cgroup."):
            return False
        if file in GUARDED_FILES:
            return file in self.user_writable
        controller, patterns = file.split(".")[0], self.user_writable
        return any(fnmatch.fnmatchcase(file, pattern) or controller == pattern for pattern in patterns)


_FIELDS = {field.metadata["key"]: field for field in attrs.fields(Policy)}
DEFAULTS: Settings = {key: field.metadata["default"] for key, field in _FIELDS.items()}


def parse_value(key: str, value: Value) -> Any:
    if key not in _FIELDS:
        raise Invalid("there is no such key")
    return _FIELDS[key].metadata["parse"](value)
