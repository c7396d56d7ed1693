"""The pool's logs are discarded with its directory tree, so a failure shows their ends."""

from pathlib import Path

import pytest

_LOGS = (
    "glidein/pilotcg-state/manager.log",
    "glidein/log/StartLog",
    "site/log/SchedLog",
    "site/log/ShadowLog",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    for log in (Path("/srv", name) for name in _LOGS if report.failed):
        if log.exists():
            report.sections.append((log.name, "\n".join(log.read_text().splitlines()[-12:])))
    return report
