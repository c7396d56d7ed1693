"""What a notebook's kernel learns of the one before it."""

import pytest

from pilotcg.notebook import words


@pytest.mark.parametrize(
    ("text", "report"), [('{"outcome": "evicted"}', {"outcome": "evicted"}), ('{"out', None)]
)
def test_a_report_is_told_once_and_one_that_is_cut_short_is_cleared_away(tmp_path, text, report):
    (path := tmp_path / "kernel.json.end").write_text(text)
    assert words.take_report(str(path)) == report
    assert not path.exists() and words.take_report(str(path)) is None
