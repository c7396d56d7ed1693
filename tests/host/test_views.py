"""status, top, history and advise."""

import fcntl
import json
import os
import pty
import select
import shutil
import signal
import struct
import termios

import classad2
import pyte
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import MIB, ROOT, wait_for

NASTY = ['say "hi" \\', "two\nlines", "[bold red]x[/]", "\x1b[31mred\x1b]0;title\x07", '\\", evil="1']


@pytest.fixture
def nasty(pilot):
    return [pilot.resident(1, name=name) for name in NASTY]


def test_status_json_has_the_promised_fields(pilot):
    run = pilot.resident(20, 100, name="reco", priority=3, cpus=2)
    status = json.loads(pilot.cli("status", "--json").stdout)
    (payload,) = status["payloads"]
    assert (status["schema"], status["mode"], status["pool"]["cgroup"], payload["cgroup"]) == (
        1,
        "polling",
        None,
        None,
    )
    assert (status["pool"]["allocation"], status["pool"]["booked"]) == (512 * MIB, 100 * MIB)
    assert (payload["name"], payload["state"], payload["priority"], payload["cpu_weight"]) == (
        "reco",
        "running",
        3,
        200,
    )
    assert 20 * MIB < payload["memory"]["used"] == status["pool"]["used"] < 30 * MIB
    assert payload["supervisor_pid"] == run.process.pid


def test_prometheus_reads_the_metrics(pilot, nasty):
    families = {f.name: f for f in text_string_to_metric_families(pilot.cli("status", "--prometheus").stdout)}
    samples = families["pilotcg_payload_memory_limit_bytes"].samples
    assert [s.labels["name"] for s in samples] == [
        n.replace("\x1b", "\\x1b").replace("\x07", "\\x07") for n in NASTY
    ]
    assert {s.value for s in samples} == {33 * MIB} and {len(s.labels) for s in samples} == {3}
    assert families["pilotcg_payloads_ended"].type == "counter"


def test_htcondor_reads_the_classad(pilot, nasty):
    text = pilot.cli("status", "--classad").stdout
    ad = classad2.parseOne(text, classad2.ParserType.Old)
    assert len(ad) == len(text.splitlines()) and all(name.startswith("Pilotcg") for name in ad)
    assert (ad["PilotcgMode"], ad["PilotcgPoolBooked"], len(ad["PilotcgPayloadNames"])) == (
        "polling",
        165,
        len(NASTY),
    )
    assert list(classad2.ClassAd("[" + ";".join(text.splitlines()) + "]")["PilotcgPayloadNames"]) == NASTY


def test_names_stay_text_in_tables_and_logs(pilot, nasty):
    status = pilot.cli("status").stdout
    for run in nasty:
        run.end()
    for text in (status, pilot.cli("history").stdout, pilot.log):
        assert "\x1b" not in text and "two\\nlines" in text and "[bold red]x[/]" in text


def test_history_works_on_a_torn_copy_after_the_pilot_has_gone(new_pilot, tmp_path):
    pilot = new_pilot("polling", {"pool": {"overbook": 2}})
    victim = pilot.resident(
        250, 300, then="trap:TERM:exit:1 say:ready await", name="victim", warn_signal="TERM"
    )
    victim.expect("ready")
    grower = pilot.resident(200, 400, priority=1)
    assert (victim.outcome, grower.go().outcome) == ("evicted", "exited")
    pilot.cli("stop")
    copy = shutil.copy(pilot.state_dir / "journal.jsonl", tmp_path)
    with open(copy, "a") as file:
        file.write('{"schema":1,"ended_at":17')

    done = pilot.cli("history", "--journal", copy, env={"PILOTCG_STATE_DIR": None})
    assert "2 payloads: 1 evicted, 1 exited" in done.stdout and "lost to evictions" in done.stdout
    assert "skipped 1 torn" in done.stderr
    timeline = pilot.cli("history", "victim", "--journal", copy).stdout
    positions = [
        timeline.index(words)
        for words in ("started:", "warned:", "its priority, 0, was the lowest", "  evicted:")
    ]
    assert positions == sorted(positions)
    assert "too little data" in pilot.cli("advise", copy).stdout


class Terminal:
    def __init__(self, pilot, columns, rows, **variables):
        self.screen, self.raw = pyte.Screen(columns, rows), b""
        self._stream = pyte.ByteStream(self.screen)
        self.fd, self.theirs = pty.openpty()
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        env = {
            "TERM": "xterm-256color",
            "LANG": "C.UTF-8",
            "COLUMNS": None,
            "LINES": None,
            "NO_COLOR": None,
            **variables,
        }
        self.process = pilot.spawn(
            [*pilot.command, "top"], env=env, stdin=self.theirs, stdout=self.theirs, stderr=self.theirs
        )

    def shows(self, text):
        while select.select([self.fd], [], [], 0.05)[0]:
            self.raw += (data := os.read(self.fd, 65536))
            self._stream.feed(data)
        return text in "\n".join(self.screen.display)


@pytest.mark.parametrize(("columns", "rows"), [(80, 24), (200, 50)])
def test_top_follows_an_eviction_and_a_manager_restart(new_pilot, columns, rows):
    pilot = new_pilot("polling", {"pool": {"overbook": 3}})
    victim = pilot.resident(250, 300, name="victim" + NASTY[3])
    crowd = [pilot.launch(["sleep", "1000"], 8, priority=1) for _ in range(20)]
    terminal = Terminal(pilot, columns, rows)
    wait_for(lambda: terminal.shows("21 running") and terminal.shows("next to be evicted: victim\\x1b[31m"))
    assert terminal.shows("more; `pilotcg status` lists all") == (rows == 24)
    assert terminal.screen.display[0].startswith("pilotcg") and terminal.shows("WEIGHT PSI PRI")

    pilot.resident(200, 400, priority=1)
    assert victim.outcome == "evicted"
    wait_for(lambda: terminal.shows("1 evicted"))
    pilot.signal_manager(signal.SIGKILL)
    wait_for(lambda: terminal.shows(f"a new manager adopted {len(crowd) + 1} payloads"))
    os.write(terminal.fd, b"q")
    wait_for(lambda: terminal.shows("") and terminal.process.poll() == 0)
    assert termios.tcgetattr(terminal.theirs)[3] & termios.ECHO and terminal.screen.title == ""


def test_top_is_plain_under_no_color_and_when_piped(pilot):
    pilot.resident(1, name="reco")
    terminal = Terminal(pilot, 80, 24, NO_COLOR="1")
    wait_for(lambda: terminal.shows("reco"))
    assert all(
        cell.fg == "default" and not cell.bold
        for row in terminal.screen.buffer.values()
        for cell in row.values()
    )
    piped = pilot.cli("top").stdout
    assert "reco" in piped and piped.isascii() and "\x1b" not in piped


def test_the_reference_has_exactly_the_statuss_fields(pilot):
    def shape(value):
        if isinstance(value, list):
            return [shape(item) for item in value[:1] if isinstance(item, dict)]
        return {key: shape(item) for key, item in value.items()} if isinstance(value, dict) else None

    pilot.resident(1)
    documented = json.loads(
        (ROOT / "docs/reference.md").read_text().split("```json\n")[2].partition("```")[0]
    )
    status = pilot.status()
    for document in (documented, status):
        document["policy"] = document["totals"]["outcomes"] = document["events"] = None  # keys vary
    assert shape(documented) == shape(status)
