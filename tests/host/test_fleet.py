"""Journals that come home in logs: `stop --print-journal`, and `fleet`, `history` and `advise` over what it wrote."""

import base64
import bz2
import gzip
import itertools
import json
import lzma
import os
import random
import shlex
import shutil
import signal

import pytest
from support import MIB, ROOT, is_alive, wait_for
from support.fleets import entry, log, summary

from pilotcg.analysis import comparison, packed
from pilotcg.analysis.reader import Reader
from pilotcg.analysis.sample import as_run
from pilotcg.wire import upgrade


@pytest.fixture
def desk(new_pilot):
    return new_pilot("polling", start=False)


def write(directory, texts):
    directory.mkdir(exist_ok=True)
    for number, text in enumerate(texts):
        (directory / f"job.{number}.0.err").write_bytes(text)
    return directory


def test_a_real_pilots_journal_and_time_come_home(new_pilot, tmp_path):
    pilot = new_pilot("polling", {"pool": {"overbook": 1.5}})
    resident = pilot.resident(20, 100)
    wait_for(lambda: pilot.status()["totals"]["used_mib_seconds"])
    assert pilot.run("alloc:300 hold").outcome == "memory_limit"
    text = pilot.cli("stop", "--print-journal", "--site", "Real").stderr
    resident.wait()
    directory = write(tmp_path / "logs", [f"before\n{text}after\n".encode()])
    (row,) = json.loads(pilot.cli("fleet", "--json", "--by", "factor", directory).stdout)["groups"]
    assert (row["name"], row["payloads"], row["modes"]) == ("memory 1.5, cores 1", 2, {"polling": 1})
    assert 0 < row["memory_used_of_booked"] < 1
    assert (
        pilot.cli("history", "--json", "--journal", directory).stdout == pilot.cli("history", "--json").stdout
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_journal_comes_home_though_the_manager_has_gone(new_pilot, tmp_path, number):
    pilot = new_pilot("polling", {"pool": {"overbook": "auto"}})
    pilot.run(["true"])
    status = pilot.status()
    os.killpg(status["watchdog_pid"], number)
    wait_for(lambda: not any(is_alive(status[key]) for key in ("manager_pid", "watchdog_pid")))
    text = pilot.cli("stop", "--print-journal").stderr
    directory = write(tmp_path / "logs", [text.encode()])
    (row,) = json.loads(pilot.cli("fleet", "--json", "--by", "factor", directory).stdout)["groups"]
    assert (row["name"], row["outcomes"]) == ("memory auto, cores 1", {"exited": 1})


def test_plain_journals_count_once_beside_copies_and_logs(desk, tmp_path):
    def journal(*entries):
        return "".join(json.dumps(each) + "\n" for each in entries).encode()

    older, newer = journal(entry(0), entry(1800, outcome="evicted")), journal(entry(10_800))
    also_packed = {**entry(1), "pool": {**entry(1)["pool"], "id": summary(7)["id"]}}
    texts = [journal(also_packed), newer, older + b'{"torn', older + newer, log(summary(7), [also_packed])]
    found = json.loads(desk.cli("fleet", "--json", write(tmp_path / "logs", texts)).stdout)
    assert (found["logs_left_out"], found["entries_left_out"]) == ({"repeated": 2}, 1)
    assert found["groups"][1] == {
        "name": "unknown",
        "pilots": 1,
        "pilots_lost": 0,
        "refusals": 0,
        "over_request": 0,
        "payloads": 3,
        "core_hours": 32,
        "work_per_core_hour": 0.0312,
        "share_of_work": 0.0244,
        "slowdown": None,
        "cores_booked": 0.0938,
        "idle": 0.375,
        "memory_used_of_booked": 0.125,
        "work_lost": 0.3333,
        "outcomes": {"exited": 2, "evicted": 1},
        "modes": {"delegated": 1},
    }
    released = desk.cli("fleet", "--json", "--by", "factor", ROOT / "tests/data/release-0.1.0/journal.jsonl")
    (row,) = json.loads(released.stdout)["groups"]
    assert (row["name"], row["payloads"]) == ("memory 2, cores 1", 5)


def test_the_figures_by_site_and_by_owner(desk, tmp_path):
    jobs = [
        entry(1),
        entry(2, outcome="evicted"),
        entry(3, "bob", peak=1900),
        entry(4, "\x1b[2J$x$", peak=1000),
    ]
    directory = write(
        tmp_path / "logs", [log(summary(1), jobs), log(summary(2, "South", work=0.25), [entry(5)])]
    )
    found = json.loads(desk.cli("fleet", "--json", directory).stdout)
    assert found["groups"][0] == {
        "name": "North",
        "pilots": 1,
        "pilots_lost": 0,
        "refusals": 0,
        "over_request": 0,
        "payloads": 1,
        "core_hours": 80,
        "work_per_core_hour": 0.5,
        "share_of_work": 0.6667,
        "slowdown": None,
        "cores_booked": 0.75,
        "idle": 0.1,
        "memory_used_of_booked": 0.25,
        "work_lost": 0.2,
        "outcomes": {"exited": 1},
        "modes": {"delegated": 1},
    }
    assert (found["total"]["work_per_core_hour"], found["comparison"]["gain"]) == (0.375, None)
    assert found["mismatches"][0] == {
        "owner": "ann",
        "payloads": 2,
        "peak_of_request": 0.25,
        "unused_gib_hours": 2.93,
    }
    ann = json.loads(desk.cli("fleet", "--json", "--by", "owner", directory).stdout)["groups"][0]
    assert (ann["pilots"], ann["core_hours"], ann["work_lost"]) == (2, 3, 0.3333)
    text = desk.cli("fleet", "--by", "owner", "--plot", tmp_path / "fleet.svg", directory).stdout
    assert "too little data" in text and "\x1b" not in text and (tmp_path / "fleet.svg").stat().st_size


def test_a_flawed_log_costs_only_itself_and_is_counted(desk, tmp_path):
    good = [log(summary(number), [entry(number)]) for number in range(8)]
    bomb = base64.b64encode(gzip.compress(bytes(2 * packed.MOST_UNPACKED_BYTES)))
    texts = [
        good[0],
        good[0],
        good[1][: good[1].index(packed.END) - 100] + b"\n" + good[2],
        good[3][good[3].index(packed.BEGIN) + 8 :],
        good[4].replace(b"H4sI", b"H4sJ"),
        b"".join(packed.MARK + word + b"\n" for word in (packed.BEGIN, bomb, packed.END)),
        random.Random(1).randbytes(3_000_000).replace(b"\n", b""),
        b"",
        b"\xef\xbb\xbf" + good[5].replace(b"\n", b" \r\n"),
        good[6].replace(b"\n", b"\nanother script's line\n12:00:01 "),
    ]
    directory = write(tmp_path / "logs", texts)
    found = json.loads(desk.cli("fleet", "--json", directory).stdout)
    assert found["total"]["pilots"] == 4
    assert found["logs_left_out"] == {"repeated": 1, "cut": 2, "damaged": 1, "too_large": 1, "foreign": 2}
    done = desk.cli("history", "--journal", directory)
    assert "4 payloads: 4 exited" in done.stdout and "2 cut" in done.stderr


def test_a_long_journal_is_cut_to_its_newest_entries_and_advise_reads_it(desk, tmp_path):
    noise = random.Random(2)
    entries = [{**entry(number), "noise": noise.randbytes(300).hex()} for number in range(4000)]
    text = log(summary(1, outcomes={"exited": 4000}), entries)
    directory = write(tmp_path / "logs", [text])
    found = list(Reader([]).read([str(directory / "job.0.0.err")]))
    pilot, kept = found[-1].pilot, [each.entry for each in found[:-1]]
    assert len(text) < 1.05 * 2**20 and len(kept) > 1500
    assert [each["noise"] for each in kept] == [each["noise"] for each in entries[pilot["left_out"] :]]
    write(directory, [log(summary(1), entries[:40])])
    assert json.loads(desk.cli("advise", "--json", directory).stdout)["payloads"] == 40


def sample(chance, rate, count):
    return [
        comparison.Yield(rate * hours * chance.uniform(0.5, 1.5), hours)
        for hours in chance.choices([4e4, 8e4], k=count)
    ]


def test_the_interval_covers_the_true_gain_though_the_faster_site_overbooks_more():
    chance = random.Random(3)
    found = [
        comparison.compare(
            [
                (sample(chance, 1.2, 20), sample(chance, 1, 5)),
                (sample(chance, 0.6, 5), sample(chance, 0.5, 20)),
            ]
        )
        for _ in range(400)
    ]
    assert 0.91 < sum(each.low < 0.2 < each.high for each in found) / 400 < 0.99
    assert comparison.compare([(sample(chance, 1.2, 50), []), ([], sample(chance, 1, 50))]) == (
        0,
        0,
        None,
        None,
        None,
    )


def test_it_says_when_overbooking_pays(desk, tmp_path):
    pilots = [summary(n, overbook="auto", work=0.6 + n % 3 / 100) for n in range(12)]
    pilots += [summary(100 + n, observing=True, work=0.5 + n % 3 / 100) for n in range(12)]
    text = desk.cli("fleet", write(tmp_path / "logs", [log(pilot, []) for pilot in pilots])).stdout
    assert "by +19.6%" in text and "It pays." in text


def test_a_baseline_from_another_week_is_not_compared():
    def pilots(rate, day):
        return [comparison.Yield(rate + n % 3, 100, day * 86_400, (day + 0.5) * 86_400) for n in range(15)]

    found = comparison.compare([(pilots(50, 12), pilots(30, 0) + pilots(50, 12))])
    assert (found.baseline_pilots, found.gain) == (15, 0)


def test_a_better_week_with_a_larger_share_is_no_gain():
    def pilots(rate, days, each_day):
        return [
            comparison.Yield(rate, 100, day * 86_400, (day + 0.5) * 86_400)
            for day in days
            for _ in range(each_day)
        ]

    first, second = range(7), range(7, 14)
    found = comparison.compare(
        [(pilots(50, first, 2) + pilots(70, second, 6), pilots(50, first, 6) + pilots(70, second, 2))]
    )
    assert (found.overbooked_pilots, found.baseline_pilots, found.gain) == (56, 56, 0)


def test_copies_count_once_a_journal_hides_no_log_and_a_pipe_is_read(desk, tmp_path):
    own = {**entry(2), "pool": {**entry(2)["pool"], "id": "other"}}
    directory = write(tmp_path / "logs", [log(summary(1), [entry(1)]), json.dumps(own).encode()])
    (directory / "journal.jsonl").write_text(f"{json.dumps(entry(1))}\n{json.dumps(entry(3))}\n")
    done = desk.cli("history", "--journal", directory)
    assert "3 payloads: 3 exited" in done.stdout and "1 repeated" in done.stderr
    for name in ("job.0.0.err", "job.1.0.err"):
        for command in ("fleet --json", "history --json --journal"):
            piped = desk.shell(f"cat {directory / name} | {shlex.join(desk.command)} {command} /dev/stdin")
            assert (piped.returncode, piped.stderr, len(piped.stdout.splitlines())) == (0, "", 1)


def test_advise_counts_an_observed_runaway_as_lost_and_leaves_out_a_stopped_payload():
    over, stopped = entry(1, peak=8000), entry(2, outcome="signaled")
    over["profile"].insert(1, [600, 2100 * MIB])
    over["report"]["would_have"], stopped["report"]["cause"] = "memory_limit", "pilot_stopped"
    run = as_run(upgrade.entry(over)).under(2000 * MIB)
    assert (run.seconds, run.is_killed) == (3600, True)
    assert (max(run.uses), run.succeeded, as_run(upgrade.entry(stopped))) == (
        2000 * MIB,
        False,
        "interrupted",
    )


def fleet_of(desk, *arguments):
    return json.loads(desk.cli("fleet", "--json", *arguments).stdout)


@pytest.mark.parametrize("status", [143, 0])
def test_a_vacated_job_is_no_work_and_neither_is_a_crash(new_pilot, tmp_path, status):
    pilot, up = new_pilot("polling"), tmp_path / "up"
    busy = "i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done"
    vacated = pilot.launch(
        ["sh", "-c", f"trap 'exit {status}' TERM; {busy}; touch {up}; while :; do sleep 0.1; done"]
    )
    wait_for(up.exists)
    vacated.process.terminate()
    assert (vacated.wait().outcome, vacated.report["terminated"]) == ("exited", True)
    pilot.run(["sh", "-c", f"{busy}; exit 1"])
    assert pilot.status()["totals"]["cpu_seconds"] > pilot.status()["totals"]["cpu_seconds_finished"] == 0
    logs = write(tmp_path / "logs", [pilot.cli("stop", "--print-journal").stderr.encode()])
    for source in (logs, pilot.state_dir):
        assert fleet_of(pilot, source)["total"]["work_per_core_hour"] == 0
    advice = json.loads(pilot.cli("advise", "--json", logs).stdout)
    assert (advice["payloads"], advice["left_out"]) == (0, {"interrupted": 1, "failed": 1})


def test_a_released_summary_loses_its_failed_jobs_and_kills_at_a_limit_are_a_loss(desk, tmp_path):
    failed, observed = entry(2), entry(4, "bob", peak=2500)
    failed["report"]["exit_code"], observed["report"]["would_have"] = 143, "memory_limit"
    outcomes = {"exited": 3, "memory_limit": 1, "refused": 5}
    pilot = summary(1, cpu_seconds=7200, cpu_seconds_finished=5400, cpu_seconds_lost=0, outcomes=outcomes)
    logs = write(
        tmp_path / "logs", [log(pilot, [entry(1), failed, entry(3, outcome="memory_limit"), observed])]
    )
    found = fleet_of(desk, logs)
    assert (found["total"]["work_per_core_hour"], found["total"]["work_lost"]) == (1 / 80, 0.25)
    assert (found["refusals"], found["total"]["over_request"]) == (5, 1)
    assert "1 of bob" in desk.cli("fleet", logs).stdout.splitlines()[0]
    assert desk.cli("history", "--summary", "--journal", logs).stdout.splitlines()[::3] == [
        "4 payloads: 3 exited, 1 memory_limit",
        "CPU time lost to kills at a limit: 30 min of 2.0 h (25.0%)",
    ]


def test_pilots_that_left_no_journal_count_against_their_factor(desk, tmp_path):
    def began(number, factor):
        return f"pilotcg: this pilot's label is {number:08x}|1798000000|0|8|polling|enforcing|{factor}|1|0|North|\n".encode()

    texts = [began(n, 2) + log(summary(n, overbook="2", work=0.6 + n % 3 / 100), []) for n in range(12)]
    texts += [began(n, 1) + log(summary(n, work=0.5 + n % 3 / 100), []) for n in range(100, 112)]
    logs = write(tmp_path / "logs", texts + [began(n, 2) for n in range(200, 212)])
    found = fleet_of(desk, "--by", "factor", logs)
    rows = [
        (row["pilots"], row["pilots_lost"], row["work_per_core_hour"], row["idle"]) for row in found["groups"]
    ]
    assert rows == [(24, 12, 0.305, 0.1), (12, 0, 0.51, 0.1)] and found["logs_left_out"] == {}
    assert (found["pilots_lost"], found["comparison"]["gain"]) == (
        12,
        pytest.approx(0.305 / 0.51 - 1, abs=1e-3),
    )


def test_rows_by_entry_and_by_day(desk, tmp_path):
    write(tmp_path / "entry_Old", [log(summary(1), [])])
    write(tmp_path / "named", [log(summary(n, entry="New", started_at=1_797_800_000), []) for n in (2, 3)])
    expected = {"entry": [("New", 2), ("Old", 1)], "day": [("2026-12-20", 2), ("2026-12-23", 1)]}
    for by, rows in expected.items():
        found = fleet_of(
            desk, "--by", by, "--plot", tmp_path / "by.svg", tmp_path / "entry_Old", tmp_path / "named"
        )
        assert [(row["name"], row["pilots"]) for row in found["groups"]] == rows
        assert "LineCollection" in (tmp_path / "by.svg").read_text()  # the intervals


def long_log(number):
    noise = random.Random(number)
    entries = [{**entry(10 * number + each), "noise": noise.randbytes(900).hex()} for each in range(3)]
    return log(summary(number, outcomes={"exited": 3}), entries)


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz", "tar", "gztar", "xztar", "zip"])
def test_compressed_logs_and_archives_read_like_plain_ones(desk, tmp_path, kind):
    plain = write(tmp_path / "plain", [long_log(1), gzip.compress(long_log(2))])
    if module := {"gz": gzip, "bz2": bz2, "xz": lzma}.get(kind):
        kept = write(tmp_path / "kept", [module.compress(long_log(number)) for number in (1, 2)])
    else:
        kept = shutil.make_archive(tmp_path / "kept", kind, plain)
    found = fleet_of(desk, kept)
    assert found == fleet_of(desk, plain) and (found["total"]["pilots"], found["logs_left_out"]) == (2, {})


def test_an_archive_past_the_limit_or_cut_costs_only_itself(desk, tmp_path):
    bomb = gzip.compress(b"\n" * 10 * MIB) * 1000
    logs = write(tmp_path / "logs", [bomb, gzip.compress(long_log(1))[:-100], long_log(2)])
    found = fleet_of(desk, logs)
    assert (found["total"]["pilots"], found["logs_left_out"]) == (1, {"too_large": 1, "damaged": 1})
    assert "300 times its size plus 64 MiB" in desk.cli("advise", logs / "job.0.0.err", expect=1).stderr


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_cut_or_oversized_member_costs_only_itself(desk, tmp_path, kind):
    cut, bomb = gzip.compress(long_log(1))[:-100], bz2.compress(b"\n" * 10 * MIB) * 100
    logs = write(tmp_path / "logs", [long_log(2), cut, bomb, long_log(3), long_log(4)])
    found = fleet_of(desk, shutil.make_archive(tmp_path / "kept", kind, logs))
    assert (found["total"]["pilots"], found["logs_left_out"]) == (3, {"too_large": 1, "damaged": 1})


def test_a_nested_run_is_a_part_of_its_parent_in_every_source(new_pilot, tmp_path):
    pilot = new_pilot("polling")
    pilot.run([*pilot.command, "run", "--memory", "20", "--", "true"])
    assert pilot.status()["totals"]["outcomes"] == {"exited": 1}
    logs = write(tmp_path / "logs", [pilot.cli("stop", "--print-journal").stderr.encode()])
    assert [fleet_of(pilot, source)["total"]["payloads"] for source in (logs, pilot.state_dir)] == [1, 1]


@pytest.mark.parametrize(
    "prefix", ["{node}: ", "12:00:{line:02} node{node}: ", "[1,{node}] 2026-12-01T09:00:{line:02}.5 "]
)
def test_nodes_that_write_to_one_log_at_once_are_told_apart(desk, tmp_path, prefix):
    nodes = [
        [
            prefix.format(node=node, line=line).encode() + text
            for line, text in enumerate(long_log(node).splitlines(True))
        ]
        for node in range(3)
    ]
    mixed = b"".join(line for lines in itertools.zip_longest(*nodes, fillvalue=b"") for line in lines)
    found = fleet_of(desk, write(tmp_path / "logs", [mixed]))
    assert (found["total"]["pilots"], found["total"]["payloads"], found["logs_left_out"]) == (3, 9, {})


def test_repeats_within_one_file_count_once(desk, tmp_path):
    own = {**entry(1), "pool": {**entry(1)["pool"], "id": summary(1)["id"]}}
    plain, packed_up = json.dumps(own).encode() + b"\n", log(summary(1), [own])
    for text in (plain + plain, plain + packed_up, packed_up + plain, packed_up + packed_up):
        logs = write(tmp_path / "logs", [text])
        found = fleet_of(desk, "--by", "owner", logs)
        assert (found["total"]["pilots"], found["total"]["payloads"], found["groups"][0]["payloads"]) == (
            1,
            1,
            1,
        )
        assert len(desk.cli("history", "--json", "--journal", logs).stdout.splitlines()) == 1
