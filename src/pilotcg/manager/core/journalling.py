"""Journal entries on their way to a disk that may be full or hung. Until they arrive, the ledger has them."""

from __future__ import annotations

import json

from pilotcg.linux.proc import Process
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Origin
from pilotcg.manager.core.state import ManagerState
from pilotcg.serving.server import Caller
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Entry, Report

MOST_UNWRITTEN = 2000
_REMEMBERED = 64  # after they are written. So is any whose supervisor may still ask a new manager for it.
_DISK_PATIENCE = 3.0
_PIECE_LENGTH = 2000  # of JSON text, which at most doubles when it is quoted in a page of the ledger
_KEY = "entry"


def _pieces(number: int, entry: Entry) -> dict[str, str]:
    text = json.dumps(entry, separators=(",", ":"))
    return {
        f"{_KEY} {number} {at}": text[at : at + _PIECE_LENGTH] for at in range(0, len(text), _PIECE_LENGTH)
    }


def recall(state: ManagerState) -> None:
    """Take over a predecessor's entries, except one that it was killed in the middle of."""
    texts: dict[int, list[tuple[int, str]]] = {}
    supervisors: dict[int, Process] = {}
    for key in [key for key in state.inherited if key.startswith(_KEY)]:
        number, at = map(int, key.split()[1:])
        piece = state.inherited.pop(key)
        texts.setdefault(number, []).append((at, piece["text"]))
        supervisors[number] = Process(*piece["supervisor"])
    for number, pieces in sorted(texts.items()):
        if number < state.entries_made and min(pieces)[0] == 0:
            entry = json.loads("".join(text for _, text in sorted(pieces)))
            state.entries[entry["report"]["id"]] = number, entry
            state.supervisor_of[entry["report"]["id"]] = supervisors[number]
        else:
            for at, _ in pieces:
                state.emit(e.Save(f"{_KEY} {number} {at}", None))
    oldest = min((number for number, _ in state.entries.values()), default=state.entries_made)
    state.entries_written = max(state.entries_written, oldest)  # a checkpoint has no entries


def report_of(state: ManagerState, id: str) -> Report | None:
    return state.entries[id][1]["report"] if id in state.entries else None


def append(state: ManagerState, origin: Origin, entry: Entry) -> None:
    state.entries[origin.id], state.supervisor_of[origin.id] = (state.entries_made, entry), origin.supervisor
    for key, text in _pieces(state.entries_made, entry).items():
        state.emit(e.Save(key, {"text": text, "supervisor": origin.supervisor.identity}))
    state.entries_made += 1
    forget_old(state)
    store(state)


def forget_old(state: ManagerState) -> None:
    for id, (number, entry) in list(state.entries.items())[:-_REMEMBERED]:
        if len(state.entries) <= MOST_UNWRITTEN:
            if number >= state.entries_written:
                return
            if state.backend.is_alive(state.supervisor_of[id]):
                continue
        del state.entries[id], state.supervisor_of[id]
        for key in _pieces(number, entry):
            state.emit(e.Save(key, None))


def unwritten(state: ManagerState) -> list[Entry]:
    return [entry for number, entry in state.entries.values() if number >= state.entries_written]


def store(state: ManagerState) -> None:
    """The disk gets one task at a time, so that nothing piles up behind it."""
    if state.storing_from is None:
        entries = unwritten(state)
        state.storing_from, state.storing_since = state.entries_made - len(entries), state.now()
        state.emit(e.Store(entries))
    elif state.now() >= state.storing_since + _DISK_PATIENCE:
        state.disk_problem = "the state directory does not answer; journal entries wait in memory"
        _release_answers(state)


def after_storing(state: ManagerState, effect: e.Store, result: tuple[int, str]) -> None:
    count, state.disk_problem = result
    if count:
        state.entries_written, state.has_unsaved_totals = (state.storing_from or 0) + count, True
    state.storing_from = None
    _release_answers(state)
    if not state.disk_problem and state.entries_written < state.entries_made:
        store(state)


def answer(state: ManagerState, caller: Caller, reply: m.Reply) -> None:
    """Reply once the journal is up to date, so that `history` shows a payload as soon as its `run` has ended."""
    state.awaiting_disk.append((state.entries_made, e.Answer(caller, reply)))
    _release_answers(state)


def _release_answers(state: ManagerState) -> None:
    while state.awaiting_disk and (state.disk_problem or state.awaiting_disk[0][0] <= state.entries_written):
        state.emit(state.awaiting_disk.pop(0)[1])
