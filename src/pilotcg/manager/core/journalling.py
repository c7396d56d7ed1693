"""Journal entries on their way to a disk that may be full or hung. Until they arrive, the ledger has them."""

from __future__ import annotations

import json

from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import Books
from pilotcg.serving.server import Caller
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Entry, Report

MOST_UNWRITTEN = 2000
_REMEMBERED = 64  # after they are written, for supervisors that ask a new manager again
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
    for key in [key for key in books.inherited if key.startswith(_KEY)]:
        number, at = map(int, key.split()[1:])
        texts.setdefault(number, []).append((at, books.inherited.pop(key)["text"]))
    for number, pieces in sorted(texts.items()):
        if number < books.entries_made and min(pieces)[0] == 0:
            entry = json.loads("".join(text for _, text in sorted(pieces)))
            books.entries[entry["report"]["id"]] = number, entry
        else:
            for at, _ in pieces:
                books.emit(e.Save(f"{_KEY} {number} {at}", None))


def report_of(books: Books, id: str) -> Report | None:
    return books.entries[id][1]["report"] if id in books.entries else None


def append(books: Books, id: str, entry: Entry) -> None:
    books.entries[id] = books.entries_made, entry
    for key, text in _pieces(books.entries_made, entry).items():
        books.emit(e.Save(key, {"text": text}))
    books.entries_made += 1
    _forget_old(books)
    store(books)


def _forget_old(books: Books) -> None:
    while len(books.entries) > _REMEMBERED:
        id, (number, entry) = next(iter(books.entries.items()))
        if number >= books.entries_written and len(books.entries) <= MOST_UNWRITTEN:
            return
        del books.entries[id]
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
