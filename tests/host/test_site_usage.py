"""`site usage`, on a log as syslog keeps it."""

import json

from pilotcg.serving.system_log import format_line


def record(pilot, job, **changes):
    fields = {"user": "ada", "pilot": pilot, "uid": 7, "job": job, "slot": f"/{job}", "started": 1798180000}
    fields |= {"cpu_seconds": 3600, "peak_bytes": 1 << 30, "seconds": 4000, "complete": True, **changes}
    return f"Dec 27 10:00:00 node pilotcg[12]: {format_line('usage', fields)}\r\n"


def test_a_days_records_become_a_table_and_a_shared_slot_counts_once(pilot, tmp_path):
    lines = [
        record("a", "1.batch"),
        record("b", "1.batch"),
        record("d", "1.batch", host="wn7"),
        record("c", "2.\x1b[31m", complete=False),
    ]
    forged = "node pilotcg[12]: " + format_line(
        "refusal", {"reason": "event=usage pilot=1 started=1 complete=true"}
    )
    (log := tmp_path / "messages").write_text("".join([*lines, lines[0], lines[0][:90] + "\n", forged]))
    with open(log) as stdin:
        done = pilot.cli("site", "usage", stdin=stdin)
    assert (
        "4 pilots, 3.00 CPU hours" in done.stdout and "at least" in done.stdout and "\x1b" not in done.stdout
    )
    assert "\nwn7 " in done.stdout and "1 usage records were damaged" in done.stderr
    with open(log) as stdin:
        assert json.loads(pilot.cli("site", "usage", "--json", stdin=stdin).stdout)["cpu_seconds"] == 10_800


def test_a_log_in_json_does_not_pass_for_a_day_without_pilots(pilot, tmp_path):
    (log := tmp_path / "export").write_text(json.dumps({"MESSAGE": record("a", "1.batch")}))
    with open(log) as stdin:
        assert "not as JSON" in pilot.cli("site", "usage", stdin=stdin).stderr
