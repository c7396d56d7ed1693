"""How a site's policy and a pilot's combine in admin mode."""

from __future__ import annotations

from pilotcg.policy.keys import AUTO, DEFAULTS, parse_value
from pilotcg.wire.documents import Settings

# These loosen a payload's limit, so where the site is silent, the default is the most.
_LIMITS = {"payload.memory_max", "payload.headroom", "payload.swap_max", "payload.pids_max"}
_BOUNDS = {"pool.overbook_max", "pool.overbook_cpus_max", "pool.slowdown_max", "pool.loss_max", "pool.burst"}
SITE_ONLY = {"observe", "pool.on_shortage", "payload.files", "user_writable", "pool.burst", "payload.strict"}


def _cap_factor(merged: Settings, site: Settings, pilot: Settings, key: str) -> None:
    """The pilot chooses a number or auto, within the site's number and the site's most."""
    most = f"{key}_max"
    bounds = [site[name] for name in (key, most) if site.get(name) and parse_value(name, site[name]) != AUTO]
    bounds = bounds or [DEFAULTS[most]]
    if pilot.get(key):
        merged[key] = pilot[key]
    if merged.get(key):
        capped = most if parse_value(key, merged[key]) == AUTO else key
        bounds.insert(0, merged.get(capped, DEFAULTS[capped]))
        merged[capped] = min(bounds, key=lambda text: parse_value(most, text))


def _observes(settings: Settings) -> bool:
    return bool(parse_value("observe", settings.get("observe", DEFAULTS["observe"])))


def merge(site: Settings, pilot: Settings) -> Settings:
    merged = {key: value for key, value in pilot.items() if key not in SITE_ONLY} | site
    for key in (_LIMITS | (_BOUNDS & site.keys())) & pilot.keys():
        most = site.get(key, DEFAULTS[key])
        ceiling, wanted = parse_value(key, most), parse_value(key, pilot[key])
        merged[key] = pilot[key] if wanted is not None and (ceiling is None or wanted < ceiling) else most
    for key in ("pool.overbook", "pool.overbook_cpus"):
        _cap_factor(merged, site, pilot, key)
        if merged.get(key) and _observes(pilot) and not _observes(site):
            merged[key] = "1"  # it cannot switch the limits off, but it gets no overbooking with them
    return {key: value for key, value in merged.items() if not key.startswith("site.")}


def overruled(pilot: Settings, merged: Settings) -> list[str]:
    """What the pilot asked for and did not get, in words."""
    asked = {
        key: value for key, value in pilot.items() if key != "pool.prior" and not key.startswith("site.")
    }
    for key in ("pool.overbook", "pool.overbook_cpus"):
        if asked.get(key) and parse_value(key, asked[key]) == AUTO:
            asked.setdefault(f"{key}_max", DEFAULTS[f"{key}_max"])
    granted = {key: merged.get(key, DEFAULTS[key]) for key in asked}
    return [
        f"the site's policy gives this pilot {key}: {granted[key]}, and not {value}"
        for key, value in asked.items()
        if parse_value(key, value) != parse_value(key, granted[key])
    ]
