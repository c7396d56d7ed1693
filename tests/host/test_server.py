"""The socket server that root runs, against callers who say anything at all."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import typing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import MIB, PATIENCE, wait_for

from pilotcg.errors import Busy, Incompatible
from pilotcg.serving.server import SILENCE_SECONDS
from pilotcg.wire import client
from pilotcg.wire import messages as wire_messages

# The real service, on a socket of its own. No slot is listed, so it can never touch a cgroup.
SERVICE = """if True:
    import os, sys
    from pilotcg.serving import server
    from pilotcg.site import service
    service.REQUESTS_PER_SECOND = int(sys.argv[2])
    service.Service({"site.users": [str(os.getuid())]}).run(server.listen(sys.argv[1], 0o600))
"""
OPS = [
    "start",
    "probe",
    "release",
    "find",
    "launch",
    "attach",
    "side_task",
    "finish",
    "hold",
    "own",
    "status",
    "watch",
    "set",
    "resize",
    "prioritise",
]
FIELDS = [
    "pid",
    "id",
    "name",
    "memory",
    "cpus",
    "priority",
    "wait",
    "waited",
    "join",
    "file",
    "value",
    "settings",
    "tag",
    "state_dir",
    "reason",
    "salvaged",
    "job_id",
]
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
)
requests = st.builds(
    lambda op, fields: json.dumps({**fields, "op": op}).encode() + b"\n",
    st.sampled_from(OPS),
    st.dictionaries(st.sampled_from(FIELDS), values),
)
truncated = st.builds(lambda line, cut: line[: cut % len(line)], requests, st.integers(0, 999))
oversized = st.builds(
    lambda byte, size: byte * size + b"\n", st.sampled_from([b"[", b"9", b"x"]), st.integers(20_000, 200_000)
)
messages = requests | truncated | oversized | st.binary(max_size=64)
fuzzing = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])


def answers_to(path, data):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PATIENCE)
        connection.connect(str(path))
        received = b""
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            while chunk := connection.recv(1 << 20):
                received += chunk
        return received


@pytest.fixture
def service(new_pilot):
    def start(requests_per_second):
        pilot = new_pilot("polling", start=False)
        pilot.spawn(
            [sys.executable, "-c", SERVICE, path := pilot.directory / "site.sock", str(requests_per_second)]
        )
        return wait_for(lambda: path.exists() and path)

    return start


@pytest.fixture
def tireless_service(service):
    return service(10**6)


@fuzzing
@given(messages)
def test_no_message_stops_the_site_service(tireless_service, data):
    assert b"internal error" not in answers_to(tireless_service, data)
    assert b"has no manager" in answers_to(tireless_service, b'{"op": "find", "tag": "x"}\n')


@fuzzing
@given(messages)
def test_no_message_stops_a_manager(pilot, data):
    manager = pilot.status()["manager_pid"]
    assert b"internal error" not in answers_to(pilot.state_dir / "manager.sock", data)
    assert pilot.status()["manager_pid"] == manager


def test_connections_and_requests_are_limited_per_user(service):
    path = service(50)
    assert b"more than 50 requests" in answers_to(path, b'{"op": "find", "tag": "x"}\n' * 200)
    with contextlib.ExitStack() as silent:
        for _ in range(64):
            silent.enter_context(contextlib.closing(client.Connection(str(path))))
        with pytest.raises(Busy, match="too many connections"):
            client.ask_once(client.Connection(str(path)), {"op": "find", "tag": "x"})


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2.5,
    float("nan"),
    2**70,
    "",
    "x",
    "\ud800\0",
    "9" * 5000,
    [],
    ["x"],
    [7],
    {},
    {"a": 1},
]


def variations(shape, good):
    """The good request, and then that with each field of its type missing, or odd in each way."""
    yield good
    for field in typing.get_type_hints(shape).keys() - {"op"}:
        yield {name: value for name, value in good.items() if name != field}
        yield from ({**good, field: value} for value in ODD_VALUES)


@contextlib.contextmanager
def sleeper():
    with subprocess.Popen(["sleep", "1000"]) as child:
        try:
            yield child.pid
        finally:
            child.kill()


def launch_of(pid):
    return {"op": "launch", "pid": pid, "name": "probe", "memory": 8 * MIB, "cpus": 1, "priority": 0}


def finish_of(id):
    return {"op": "finish", "id": id, "signal": 9, "cpu_seconds": 0, "salvaged": []}


def connect(pilot):
    return contextlib.closing(client.Connection(str(pilot.state_dir / "manager.sock"), PATIENCE))


@pytest.mark.parametrize(
    "shape", ["Launch", "Finish", "SideTask", "SetFile", "SetPriority", "Resize", "HoldJob"]
)
def test_each_field_of_a_managers_request_is_reached_and_survived(pilot, shape):
    """The caller is a real supervisor of a real payload, so nothing is turned away before its fields are used."""
    manager, replies = pilot.status()["manager_pid"], []
    with connect(pilot) as cron:  # or no job would be held
        cron.send({"op": "watch", "is_startd_cron": True})
        cron.exchange({"op": "status"})
    for number in range(len(list(variations(getattr(wire_messages, shape), {})))):
        with sleeper() as pid, connect(pilot) as connection:
            id = None if shape == "Launch" else connection.exchange(launch_of(pid))["id"]
            good = {
                "Launch": launch_of(pid),
                "Finish": finish_of(id),
                "SideTask": {"op": "side_task", "id": id, "pid": None},
                "SetFile": {"op": "set", "name": id, "file": "cpu.weight", "value": "5"},
                "SetPriority": {"op": "prioritise", "name": id, "priority": 1},
                "Resize": {"op": "resize", "name": id, "memory": 9 * MIB},
                "HoldJob": {
                    "op": "hold",
                    "job_id": "1.0",
                    "slot": "slot1",
                    "reason": "x",
                    "subcode": 1,
                    "is_due": True,
                },
            }[shape]
            replies.append(connection.exchange(list(variations(getattr(wire_messages, shape), good))[number]))
            if id := id or replies[-1].get("id"):
                connection.exchange(finish_of(id))
    assert replies[0].get("ok") and sum("error" in reply for reply in replies) > len(ODD_VALUES)
    assert [reply for reply in replies if "internal" in reply.get("error", "")] == []
    assert pilot.status()["manager_pid"] == manager


def test_a_connection_that_keeps_asking_is_not_cut_and_a_silent_one_is(pilot):
    with connect(pilot) as silent, connect(pilot) as talker:
        opened = time.monotonic()
        wait_for(
            lambda: talker.exchange({"op": "status"})["ok"]
            and time.monotonic() > opened + SILENCE_SECONDS + 1
        )
        with pytest.raises(ConnectionResetError):
            silent.receive()


def test_two_launches_over_one_connection_leak_no_booking(pilot):
    program = f"""if True:
        import os, subprocess
        from pilotcg.wire import client
        connection = client.Connection({str(pilot.state_dir / "manager.sock")!r})
        for _ in range(2):
            connection.exchange({{**{launch_of(0)}, "pid": subprocess.Popen(["sleep", "1000"]).pid}})
        print("launched", flush=True)
        os.read(0, 1)
    """
    process = pilot.spawn([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"launched\n" and pilot.status()["pool"]["booked"] == 16 * MIB
    os.kill(process.pid, signal.SIGKILL)
    process.communicate()
    wait_for(lambda: pilot.status()["pool"]["booked"] == 0)


def test_a_request_of_a_later_protocol_is_told_so(pilot):
    with pytest.raises(Incompatible, match="format version 99"):
        client.ask(str(pilot.state_dir), {"op": "status", "protocol": 99})
