"""How a site's policy and a pilot's combine in admin mode."""

from __future__ import annotations

from pilotcg.policy.keys import parse_value
from pilotcg.wire.documents import Settings

PILOT_MAY_LOWER = frozenset(
    {
        "pool.overbook",
        "pool.burst",
        "payload.memory_max",
        "payload.headroom",
        "payload.swap_max",
        "payload.pids_max",
    }
)
SITE_ONLY = frozenset({"observe", "user_writable", "pool.burst", "payload.strict"})


def merge(site: Settings, pilot: Settings) -> Settings:
    merged = {key: value for key, value in pilot.items() if key not in SITE_ONLY} | site
    for key in PILOT_MAY_LOWER & site.keys() & pilot.keys():
        ceiling, wanted = parse_value(key, site[key]), parse_value(key, pilot[key])
        if wanted is not None and (ceiling is None or wanted < ceiling):
            merged[key] = pilot[key]
    return {key: value for key, value in merged.items() if not key.startswith("site.")}
