"""What ended pilots may leave on a node."""

import os

from pilotcg.site import pilots


def test_the_newest_stay_within_a_bound_for_each_user_and_for_the_node(tmp_path, monkeypatch):
    monkeypatch.setattr(pilots, "DIRECTORIES", str(tmp_path))
    for number in range(330):
        (tmp_path / f"{number if number < 300 else 7}-{number}").mkdir()
    (tmp_path / "0-0/pool").write_text("not cleared up yet")
    (tmp_path / "299-299/journal.jsonl").touch()
    os.truncate(tmp_path / "299-299/journal.jsonl", pilots.ENDED_BYTES + 1)
    (tmp_path / "stray").touch()
    pilots.forget_old(set())
    (tmp_path / "stray").unlink()
    left = sorted(int(path.name.split("-")[1]) for path in tmp_path.iterdir())
    assert left == [0, *range(207, 299), *range(322, 330)]
