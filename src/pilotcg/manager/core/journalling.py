"""Journal entries on their way to a disk that may be full or hung. Until they arrive, the ledger has them."""

from __future__ import annotations

import json

from pilotcg.linux.proc import Process
from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Origin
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


def recall(books: Books) -> None:
    """Take over a predecessor's entries, except one that it was killed in the middle of."""
    texts: dict[int, list[tuple[int, str]]] = {}
    supervisors: dict[int, Process] = {}
    for key in [key for key in books.inherited if key.startswith(_KEY)]:
        number, at = map(int, key.split()[1:])
        piece = books.inherited.pop(key)
        texts.setdefault(number, []).append((at, piece["text"]))
        supervisors[number] = Process(*piece["supervisor"])
    for number, pieces in sorted(texts.items()):
        if number < books.entries_made and min(pieces)[0] == 0:
            entry = json.loads("".join(text for _, text in sorted(pieces)))
            books.entries[entry["report"]["id"]] = number, entry
            books.supervisor_of[entry["report"]["id"]] = supervisors[number]
        else:
            for at, _ in pieces:
                books.emit(e.Save(f"{_KEY} {number} {at}", None))
    oldest = min((number for number, _ in books.entries.values()), default=books.entries_made)
    books.entries_written = max(books.entries_written, oldest)  # a checkpoint has no entries


def report_of(books: Books, id: str) -> Report | None:
    return books.entries[id][1]["report"] if id in books.entries else None


def append(books: Books, origin: Origin, entry: Entry) -> None:
    books.entries[origin.id], books.supervisor_of[origin.id] = (books.entries_made, entry), origin.supervisor
    for key, text in _pieces(books.entries_made, entry).items():
        books.emit(e.Save(key, {"text": text, "supervisor": origin.supervisor.identity}))
    books.entries_made += 1
    forget_old(books)
    store(books)


def forget_old(books: Books) -> None:
    for id, (number, entry) in list(books.entries.items())[:-_REMEMBERED]:
        if len(books.entries) <= MOST_UNWRITTEN:
            if number >= books.entries_written:
                return
            if books.backend.is_alive(books.supervisor_of[id]):
                continue
        del books.entries[id], books.supervisor_of[id]
        for key in _pieces(number, entry):
            books.emit(e.Save(key, None))


def unwritten(books: Books) -> list[Entry]:
    return [entry for number, entry in books.entries.values() if number >= books.entries_written]


def store(books: Books) -> None:
    """The disk gets one task at a time, so that nothing piles up behind it."""
    if books.storing_from is None:
        entries = unwritten(books)
        books.storing_from, books.storing_since = books.entries_made - len(entries), books.now()
        books.emit(e.Store(entries))
    elif books.now() >= books.storing_since + _DISK_PATIENCE:
        books.disk_problem = "the state directory does not answer; journal entries wait in memory"
        _release_answers(books)


def after_storing(books: Books, effect: e.Store, result: tuple[int, str]) -> None:
    count, books.disk_problem = result
    if count:
        books.entries_written, books.has_unsaved_totals = (books.storing_from or 0) + count, True
    books.storing_from = None
    _release_answers(books)
    if not books.disk_problem and books.entries_written < books.entries_made:
        store(books)


def answer(books: Books, caller: Caller, reply: m.Reply) -> None:
    """Reply once the journal is up to date, so that `history` shows a payload as soon as its `run` has ended."""
    books.awaiting_disk.append((books.entries_made, e.Answer(caller, reply)))
    _release_answers(books)


def _release_answers(books: Books) -> None:
    while books.awaiting_disk and (books.disk_problem or books.awaiting_disk[0][0] <= books.entries_written):
        books.emit(books.awaiting_disk.pop(0)[1])
