"""The journal, the ledger and reports."""

import json
import os

import pytest
from support import ROOT

from pilotcg.analysis import sample
from pilotcg.analysis.reader import Reader
from pilotcg.wire import journal
from pilotcg.wire.ledger import Ledger
from pilotcg.wire.report import take_report

RELEASED = ROOT / "tests/data/release-0.1.0/journal.jsonl"
ENTRY = json.loads(RELEASED.read_text().splitlines()[0])


def numbers_in(directory):
    return [entry["priority"] for entry in journal.entries_at(str(directory))]


def test_a_stored_journal_opens_whole():
    reader = Reader([str(RELEASED)])
    entries = [entry for entry, _ in reader.read(reader.files)]
    assert [entry["report"]["outcome"] for entry in entries] == [
        "exited",
        "memory_limit",
        "refused",
        "evicted",
        "exited",
    ]
    assert reader.torn_lines == 0 and [isinstance(sample.as_run(entry), str) for entry in entries] == [
        False,
        False,
        True,
        True,
        False,
    ]


def test_a_journal_is_bounded_and_keeps_the_latest(tmp_path):
    writer = journal.Journal(str(tmp_path), file_bytes=10_000)
    for number in range(100):
        writer.append({**ENTRY, "priority": number})
    kept = numbers_in(tmp_path)
    assert kept == list(range(kept[0], 100)) and len(kept) > 8
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 20_000


def test_a_torn_line_loses_nothing_else(tmp_path):
    journal.Journal(str(tmp_path)).append({**ENTRY, "priority": 1})
    with open(tmp_path / "journal.jsonl", "a") as file:
        file.write('[]\n{"report": 5}\n' + json.dumps(ENTRY)[:100])
    journal.Journal(str(tmp_path)).append({**ENTRY, "priority": 2})
    assert numbers_in(tmp_path) == [1, 2]


def test_a_ledger_hands_over_what_was_last_saved():
    fd = os.memfd_create("ledger")
    ledger = Ledger(fd)
    for key in "abc":
        ledger.save(key, {"notes": [key]})
    ledger.save("b", None)
    ledger.save("d", {"timeline": [f"{n:0500}" for n in range(50)]})
    inherited = Ledger(fd).inherited
    assert sorted(inherited) == ["a", "c", "d"] and os.fstat(fd).st_size == 3 * 4096
    assert [int(inherited["d"]["timeline"][index]) for index in (0, -1)] == [0, 49]
    os.close(fd)


@pytest.mark.parametrize(
    ("text", "report"), [('{"outcome": "evicted"}', {"outcome": "evicted"}), ('{"out', None)]
)
def test_a_report_is_told_once_and_one_that_is_cut_short_is_cleared_away(tmp_path, text, report):
    (path := tmp_path / "kernel.json.end").write_text(text)
    assert take_report(str(path)) == report
    assert not path.exists() and take_report(str(path)) is None
