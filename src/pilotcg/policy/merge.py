"""How a site's policy and a pilot's combine in admin mode."""

from __future__ import annotations

from pilotcg.policy.keys import AUTO, DEFAULTS, parse_value
from pilotcg.wire.documents import Settings

PILOT_MAY_LOWER = {"pool.overbook_max", "pool.overbook_cpus_max", "pool.slowdown_max", "pool.burst"}
PILOT_MAY_LOWER |= {"pool.loss_max"}
PILOT_MAY_LOWER |= {"payload.memory_max", "payload.headroom", "payload.swap_max", "payload.pids_max"}
SITE_ONLY = {"observe", "pool.on_shortage", "payload.files", "user_writable", "pool.burst", "payload.strict"}


def _cap_factor(merged: Settings, site: Settings, pilot: Settings, key: str) -> None:
    """The pilot chooses a number or auto, within the site's number and the site's most."""
    most = f"{key}_max"
    bounds = [site[name] for name in (key, most) if site.get(name) and parse_value(name, site[name]) != AUTO]
    if site.get(key) and not bounds:
        bounds = [DEFAULTS[most]]
    if pilot.get(key):
        merged[key] = pilot[key]
    if bounds and merged.get(key):
        capped = most if parse_value(key, merged[key]) == AUTO else key
        bounds.insert(0, merged.get(capped, DEFAULTS[capped]))
        merged[capped] = min(bounds, key=lambda text: parse_value(most, text))


def _observes(settings: Settings) -> bool:
    return bool(parse_value("observe", settings.get("observe", DEFAULTS["observe"])))


def merge(site: Settings, pilot: Settings) -> Settings:
    merged = {key: value for key, value in pilot.items() if key not in SITE_ONLY} | site
    for key in PILOT_MAY_LOWER & site.keys() & pilot.keys():
        ceiling, wanted = parse_value(key, site[key]), parse_value(key, pilot[key])
        if wanted is not None and (ceiling is None or wanted < ceiling):
            merged[key] = pilot[key]
    for key in ("pool.overbook", "pool.overbook_cpus"):
        _cap_factor(merged, site, pilot, key)
        if merged.get(key) and _observes(pilot) and not _observes(site):
            merged[key] = "1"  # it cannot switch the limits off, but it gets no overbooking with them
    return {key: value for key, value in merged.items() if not key.startswith("site.")}
