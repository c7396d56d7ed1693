"""`fleet` on slots' ads, by owner and width, and as a page."""

import html.parser
import json

import pytest
from support.fleets import entry, log, slot, summary
from support.histories import BEGAN, ad, as_json, as_long

MARKUP = "<script>alert(1)</script>"


@pytest.fixture
def fleet(new_pilot, tmp_path):
    desk = new_pilot("polling", start=False)

    def run(texts, *arguments, expect=0):
        for number, text in enumerate(texts):
            (tmp_path / f"in{number}").write_bytes(text if isinstance(text, bytes) else text.encode())
        return desk.cli("fleet", *arguments, *(tmp_path / f"in{n}" for n in range(len(texts))), expect=expect)

    return run


@pytest.mark.parametrize("write", [as_long, as_json])
def test_a_glidein_counts_once_by_its_newest_ad(fleet, write):
    older = slot(1, Name="slot1_1@glidein_1", PilotcgSeconds=100, PilotcgTotalExited=0)
    ads = [
        older,
        slot(1),
        slot(1, Name="slot1_2@glidein_1"),
        older,
        {"MyType": "Machine", "Name": "other"},
        slot(2),
    ]
    total = json.loads(fleet([write(ads)], "--json").stdout)["total"]
    assert (total["pilots"], total["outcomes"], total["core_hours"]) == (2, {"exited": 40}, 160)
    assert (total["work_per_core_hour"], total["slowdown"]) == (0.5, 1.05)


def test_a_pilot_whose_log_has_no_journal_yet_is_not_lost_if_it_has_an_ad(fleet):
    label = "pilotcg: this pilot's label is 00000001|1798000000|0|8|polling|enforcing|auto|auto|0|North|\n"
    assert [
        json.loads(fleet(texts, "--json").stdout)["pilots_lost"]
        for texts in ([label], [label, as_long([slot(1)])])
    ] == [1, 0]


def test_who_is_hurt_by_owner_and_by_width_from_logs_and_history_together(fleet):
    wide = {**entry(3, "bob"), "cpus": 8.0}
    wide["report"]["cpu_wait_seconds"] = 1200.0
    texts = [
        log(summary(1, overbook="2"), [entry(1), entry(2, outcome="evicted"), wide]),
        as_long([ad(1, MachineAttrPilotcgPilot0=f"other|{BEGAN}|0|8|polling|observing|1|1|{BEGAN}|North|")]),
    ]
    rows = json.loads(fleet(texts, "--json", "--by", "owner,factor").stdout)["groups"]
    assert [
        (row["owner"], row["factor"], row["outcomes"], row["share_of_work"], row["slowdown"]) for row in rows
    ] == [
        ("bob", "memory 2, cores 1", {"exited": 1}, 0.5, 1.5),
        ("ann", "memory 2, cores 1", {"exited": 1, "evicted": 1}, 0.5, None),
        ("ann", "observing", {"exited": 1}, 1, None),
    ]
    lines = fleet(texts, "--by", "width").stdout.splitlines()
    assert [line.split()[:4] for line in lines[1:3]] == [["8", "1", "0", "1"], ["1", "2", "0", "3"]]
    assert "as in owner,factor" in fleet(texts, "--by", "owner,colour", expect=2).stderr


def test_the_report_has_the_gain_and_the_forecast_and_names_stay_text(fleet, tmp_path):
    texts = [
        log(
            summary(n, MARKUP, "2" if n < 12 else "1", 0.6 if n < 12 else 0.5),
            [entry(n, MARKUP), entry(n + 50)],
        )
        for n in range(24)
    ]
    fleet(texts, "--report", tmp_path / "page.html")
    tags, words, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), words.append
    parser.feed((tmp_path / "page.html").read_text())
    text = "|".join(words)
    assert "script" not in dict(tags) and f"{MARKUP} / memory 2, cores 1" in words
    assert "From 2026-12-23 04:26 to 2026-12-23 14:26 UTC" in text and "192 core-hours gained" in text
    assert "memory 2, cores 1|+0%|+20% (+20% to +20%)" in text
    assert [value[:10] for _, pairs in tags for name, value in pairs if name in ("src", "href")] == [
        "data:image"
    ] * 5


def test_a_glidein_in_which_pilotcg_did_not_start_is_unhealthy(fleet):
    ads = [
        {"MyType": "Machine", "Name": f"slot{n}@g", "GLIDEIN_Site": "S", "PilotcgMode": "none"}
        for n in (1, 2)
    ]
    assert (
        'pilots_unhealthy{site="S",factor="memory 1, cores 1"} 1\n'
        in fleet([as_long(ads)], "--prometheus").stdout
    )


def test_an_empty_file_is_called_empty_and_has_no_series(fleet):
    assert all(line[0] == "#" for line in fleet([""], "--prometheus").stdout.splitlines())
    assert "in0 is empty" in fleet([""], expect=1).stderr
