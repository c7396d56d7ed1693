"""Starts a manager in the strongest mode that the host gives."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Literal

from pilotcg.base.units import format_size
from pilotcg.errors import Invalid, PilotcgError, explain
from pilotcg.linux import slot
from pilotcg.linux.mounts import Mounts
from pilotcg.policy import merge
from pilotcg.startup import launch
from pilotcg.wire import client, protocol, statedir
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Mode, Status

MODES: tuple[Mode, ...] = ("admin", "delegated", "polling")
_SITE_PATIENCE, _PROBE_PATIENCE = 150.0, 15.0


class NoSiteService(PilotcgError):
    pass


def ask_site(request: m.Start | m.Probe, patience: float = _SITE_PATIENCE) -> Any:
    path = client.site_socket()
    try:
        connection = client.Connection(path, patience)
    except OSError as error:
        raise NoSiteService(
            f"no site service answers at {path} ({error.strerror}). Ask the site to run `pilotcg site serve`"
        ) from None
    with contextlib.closing(connection):
        if (uid := connection.servers_uid()) != 0:
            raise PilotcgError(f"{path} is served by uid {uid}, not by root. Check PILOTCG_SITE_SOCKET")
        try:
            return protocol.checked(connection.exchange(request))
        except OSError as error:
            raise PilotcgError(f"the site service did not answer ({explain(error)}). Tell the site") from None


def _what_was_capped(request: m.Start, directory: str) -> list[str]:
    status: Status = client.ask(directory, {"op": "status"})["status"]
    pool, notes = status["pool"], merge.overruled(request["settings"], status["policy"])
    if pool["allocation"] < (request.get("allocation") or 0):
        notes.append(
            f"the site gives this pilot only the {format_size(pool['allocation'])} that its slot has"
        )
    if pool["cpus"] < request["cpus"]:
        notes.append(f"the site gives this pilot only the {pool['cpus']:g} cores that its slot has")
    return notes


def _start_admin(request: m.Start) -> tuple[str, list[str]]:
    # A broken service then costs only the probe's short wait.
    ask_site({"op": "probe", "settings": request["settings"]}, _PROBE_PATIENCE)
    found: m.Found = ask_site(request)
    directory = found["home"]
    if request.get("private_request") is None:
        for name in statedir.FILES:
            path = os.path.join(request["state_dir"], name)
            if os.path.isfile(path) and name.startswith(statedir.JOURNAL):
                os.replace(path, f"{path}.before-{os.path.basename(directory)}")  # an earlier pilot's
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.symlink(os.path.join(directory, name), path)
        return directory, _what_was_capped(request, directory)
    return directory, []


def _start_own(request: m.Start, mode: Mode, cgroup: str | None, log_to_stderr: bool) -> str:
    found = slot.find_delegated(Mounts(), cgroup, os.geteuid()) if mode == "delegated" else None
    statedir.replace_links(request["state_dir"])
    plan = launch.make_plan(request, mode, request["state_dir"], (os.geteuid(), os.getegid()), found)
    launch.launch(plan, log_to_stderr=log_to_stderr)
    return request["state_dir"]


def start(
    request: m.Start, mode: Mode | Literal["auto"], cgroup: str | None = None, *, log_to_stderr: bool = False
) -> tuple[str, list[str]]:
    """The manager's real directory, and the reasons against stronger modes that someone should hear."""
    reasons: list[str] = []
    for candidate in MODES if mode == "auto" else (mode,):
        try:
            if candidate == "admin":
                return _start_admin(request)
            return _start_own(request, candidate, cgroup, log_to_stderr), reasons
        except Invalid:
            raise
        except (PilotcgError, OSError) as error:
            reason = f"no {candidate} mode: {explain(error)}"
            if mode != "auto" or candidate == "polling" or (candidate == "delegated" and cgroup):
                raise PilotcgError(reason) from None
            if not isinstance(error, NoSiteService):
                reasons.append(reason)
    raise AssertionError("polling is the last resort")
