"""pilotcg site serve"""

from __future__ import annotations

import logging
import os
import socket

from pilotcg.cli.parsing import Parser
from pilotcg.errors import PilotcgError
from pilotcg.linux.sockets import reach
from pilotcg.policy import file as policy_file
from pilotcg.serving import server
from pilotcg.serving.timers import log
from pilotcg.site import service
from pilotcg.wire.protocol import DEFAULT_SITE_SOCKET

DEFAULT_CONFIG = "/etc/pilotcg/site.yaml"
_SYSTEMDS_FIRST_FD = 3


def parser() -> Parser:
    result = Parser(
        "site",
        "As root, give each listed user's pilot a manager whose limits the pilot cannot change.",
        "pilotcg site serve",
        "pilotcg site serve --config site.yaml --socket /run/pilotcg/test.sock",
    )
    result.add_argument("action", choices=["serve"])
    result.add_argument(
        "--config", metavar="FILE", default=DEFAULT_CONFIG, help=f"(default: {DEFAULT_CONFIG})"
    )
    result.add_argument(
        "--socket", metavar="PATH", default=DEFAULT_SITE_SOCKET, help=f"(default: {DEFAULT_SITE_SOCKET})"
    )
    return result


def _listener(path: str) -> socket.socket:
    if os.environ.pop("LISTEN_PID", None) == str(os.getpid()):
        os.set_inheritable(_SYSTEMDS_FIRST_FD, False)
        return socket.socket(fileno=_SYSTEMDS_FIRST_FD)
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            reach(probe.connect, path)
        except OSError:
            if os.path.isfile(path) or os.path.isdir(path):
                raise PilotcgError(f"{path} exists, and is not a socket. Choose another --socket") from None
        else:
            raise PilotcgError(f"a service already listens at {path}. Stop it, or choose another --socket")
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    return server.listen(path, 0o666)


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    if os.geteuid() != 0:
        raise PilotcgError(
            "the site service must run as root. Without root, `pilotcg start` uses delegated mode"
        )
    policy_file.require_root_control(options.config)
    settings = policy_file.load(options.config)
    os.umask(0o022)
    os.makedirs(service.PILOT_DIRECTORIES, 0o711, exist_ok=True)
    os.makedirs(service.OWNERSHIP_RECORDS, 0o700, exist_ok=True)
    policy_file.require_root_control(service.PILOT_DIRECTORIES)
    logging.basicConfig(level=logging.INFO, format="pilotcg: %(message)s")
    listener = _listener(os.path.abspath(options.socket))
    log.info("serving pilots")
    service.Service(settings).run(listener)
    return 0
