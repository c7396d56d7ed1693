"""pilotcg site"""

from __future__ import annotations

import functools
import json
import logging
import os
import socket

from pilotcg.base.text import printable
from pilotcg.cli.parsing import Parser
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.policy import file as policy_file
from pilotcg.serving import server
from pilotcg.serving.timers import log
from pilotcg.site import check, pilots, service
from pilotcg.wire.client import reach
from pilotcg.wire.protocol import DEFAULT_SITE_SOCKET

DEFAULT_CONFIG = "/etc/pilotcg/site.yaml"
_SYSTEMDS_FIRST_FD = 3
_WHAT_IT_DOES = {
    "serves": "will give pilots admin mode",
    "declines": "will start, but decline every pilot. They then take a weaker mode",
    "fails": "will not start, and a reload will keep the last good policy",
}


def parser() -> Parser:
    result = Parser(
        "site",
        "As root, give each listed user's pilot a manager whose limits the pilot cannot change.\n"
        "`check` says what the service would do on this node. It exits with 1 for a problem, and 2 if it would not start.\n"
        "`status` shows the node's pilots and the recent refusals, and exits with 1 if the service is down.\n"
        "`usage` reads the system's log on standard input, and shows what each ended pilot used.",
        "pilotcg site serve",
        "pilotcg site check --config site.yaml",
        "pilotcg site status --prometheus",
        "journalctl -t pilotcg _UID=0 --since yesterday --until today | pilotcg site usage",
        "pilotcg site serve --config site.yaml --socket /run/pilotcg/test.sock",
    )
    result.add_argument("action", choices=["serve", "check", "status", "usage"])
    formats = result.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="for check, status and usage: print JSON")
    formats.add_argument("--prometheus", action="store_true", help="for status: print metrics")
    add = result.add_argument
    add(
        "--config",
        metavar="FILE",
        default=DEFAULT_CONFIG,
        help="(default: %(default)s, with site.d/*.yaml beside it)",
    )
    add("--socket", metavar="PATH", default=DEFAULT_SITE_SOCKET, help="(default: %(default)s)")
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


def _tell_systemd_it_is_ready() -> None:
    log.info("serving pilots")
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)


def _serve(config: str, path: str) -> None:
    load = functools.partial(check.load_trusted, config)
    settings = load()
    os.umask(0o022)
    os.makedirs(pilots.DIRECTORIES, 0o711, exist_ok=True)
    os.makedirs(pilots.OWNERSHIP_RECORDS, 0o700, exist_ok=True)
    policy_file.require_root_control(pilots.DIRECTORIES)
    logging.basicConfig(level=logging.INFO, format="pilotcg: %(message)s")
    service.Service(settings, load).run(_listener(os.path.abspath(path)), _tell_systemd_it_is_ready)


def _check(config: str, *, as_json: bool) -> int:
    verdict = check.examine(config)
    lines = [f"problem: {text}" for text in verdict["problems"]]
    lines += [f"note: {text}" for text in verdict["notes"]]
    for each in verdict["allows"] if verdict["service"] == "serves" else ():
        lines.append(
            f"{', '.join(each['users'])} may book {each['overbook']:g} times the memory and {each['overbook_cpus']:g} "
            f"times the cores, with limits of {each['headroom']:g} times a request"
        )
    lines.append(f"with {', '.join(verdict['files'])}, the service {_WHAT_IT_DOES[verdict['service']]}")
    print(json.dumps(verdict) if as_json else "\n".join(map(printable, lines)))
    return 2 if verdict["service"] == "fails" else int(bool(verdict["problems"]))


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    if options.action == "usage" and not options.prometheus:
        from pilotcg.cli import site_usage

        site_usage.show(as_json=options.json)
        return 0
    if options.action == "check" and not options.prometheus:
        return _check(options.config, as_json=options.json)
    if options.action != "status" and (options.json or options.prometheus):
        raise Invalid(
            f"`site {options.action}` has no such format. Only `site status` has both --json and --prometheus"
        )
    if os.geteuid() != 0:
        raise PilotcgError(f"`site {options.action}` must run as root. Without root, use `pilotcg start`")
    if options.action == "serve":
        _serve(options.config, options.socket)
        return 0
    from pilotcg.cli import site_status  # the service itself stays without rich

    node = site_status.gather(options.socket)
    if options.json:
        print(json.dumps(node))
    elif options.prometheus:
        print(site_status.prometheus(node), end="")
    else:
        site_status.show(node)
    return int(node["service"] is None)
