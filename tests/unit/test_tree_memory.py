"""The races in adding up a process tree, which real processes meet only now and then."""

import threading
from types import SimpleNamespace

import pytest
from support import MIB

from pilotcg.backends.polling import memory

SIZE = 120 * MIB


def forks(count):
    stat = {"start": 1, "cpu_seconds": 0, "minor_faults": 0, "resident_pages": 1, "parent": 1}
    return {pid: SimpleNamespace(only_forked=pid > 1, **stat) for pid in range(1, count + 1)}


@pytest.fixture
def alive(monkeypatch):
    """The pids that share SIZE. Only the parent, 1, has mapped files."""
    pids = set()
    monkeypatch.setattr(memory.proc, "resident", lambda pid: (SIZE * (pid in pids), 0, MIB * (pid == 1)))
    return pids


def test_children_that_end_during_a_walk_leave_their_pages_counted_once(alive, monkeypatch):
    def proportional(pid):
        share = SIZE // len(alive)
        alive.discard(pid if pid > 1 else None)
        return share, 0

    monkeypatch.setattr(memory.proc, "proportional", proportional)
    alive.update(living := forks(6))
    assert memory.TreeMemory(0).measure(living, exact=True)[0] == SIZE


@pytest.mark.parametrize("kept_by_parent", [0, MIB, SIZE // 2, SIZE])
def test_new_children_add_only_what_they_grow_whatever_their_parent_kept(monkeypatch, kept_by_parent):
    sizes, clock = {1: SIZE}, iter(range(100))
    monkeypatch.setattr(memory.proc, "resident", lambda pid: (sizes[pid], 0, MIB * (pid == 1)))
    monkeypatch.setattr(memory.proc, "proportional", lambda pid: (sizes[pid], 0))
    # The first walk takes a second by this clock, so no other is due during the test.
    monkeypatch.setattr(memory, "time", SimpleNamespace(monotonic=lambda: next(clock), time=float))
    tree = memory.TreeMemory(0)
    tree.measure(forks(1), exact=False)

    def use_with(new_sizes):
        sizes.update(new_sizes)
        living = forks(3)
        for pid, stat in living.items():
            stat.resident_pages = sizes[pid]
        return tree.measure(living, exact=False)[0]

    assert use_with({1: kept_by_parent, 2: SIZE, 3: SIZE}) == SIZE
    assert use_with({1: SIZE, 2: 2 * SIZE, 3: 2 * SIZE}) == 3 * SIZE


def test_a_doubt_ends_though_looks_are_far_apart(alive, monkeypatch):
    walk_may_end, clock = threading.Event(), iter(range(100))
    monkeypatch.setattr(memory.proc, "proportional", lambda _: walk_may_end.wait() and None)
    monkeypatch.setattr(memory, "time", SimpleNamespace(monotonic=lambda: next(clock), time=float))
    alive.update(living := forks(100))
    tree = memory.TreeMemory(0)
    doubts = [tree.measure(living, exact=exact)[2] for exact in (True, False, True)]
    walker = tree._walker
    walk_may_end.set()
    walker.join()
    assert doubts == [True, False, False]


def test_without_a_thread_the_walk_is_still_made(alive, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(memory.proc, "proportional", lambda _: (SIZE // 2, 0))
    alive.update(living := forks(40))
    for pid in range(2, 41):
        living[pid].parent = 0  # so that none is taken for a child of vfork
    assert memory.TreeMemory(0).measure(living, exact=True) == (20 * SIZE, MIB, False)
