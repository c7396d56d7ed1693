"""The socket server that root runs, against callers who say anything at all."""

import contextlib
import json
import socket
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import PATIENCE, wait_for

from pilotcg import client
from pilotcg.errors import Busy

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
    "aide",
    "finish",
    "hold",
    "own",
    "status",
    "watch",
    "set",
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
            client.ask_once(str(path), {"op": "find", "tag": "x"})
