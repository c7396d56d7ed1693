import pytest

from pilotcg.base.units import parse_duration, parse_size
from pilotcg.batch.htcondor.site import htcondor_warning
from pilotcg.errors import Invalid
from pilotcg.linux.signals import parse_signal


@pytest.mark.parametrize(
    "text", ["4096", "4G", "4g", "4GB", "4Gi", "4 GiB", " 4 gb ", "4194304K", "0.00390625T", "4096.0"]
)
def test_every_spelling_of_four_gibibytes(text):
    assert parse_size(text) == 4294967296


@pytest.mark.parametrize(
    "text", ["0", "-1", "", "G", "1.2.3", "1e3", "nan", "inf", "2 G B", "5B", "9" * 400, "²"]
)
def test_nonsense_is_no_size(text):
    with pytest.raises(Invalid):
        parse_size(text)


def test_durations():
    assert [parse_duration(text) for text in ("30", "250ms", "1.5 s", "5m", "2H")] == [
        30,
        0.25,
        1.5,
        300,
        7200,
    ]
    for text in ("-1", "5 minutes", "", "9" * 400):
        with pytest.raises(Invalid):
            parse_duration(text)


def test_signals():
    assert {parse_signal(text) for text in ("USR1", "SIGUSR1", "usr1", "10")} == {10}
    for text in ("KILL", "19", "0", "_IGN", "", "99", "NAL"):
        with pytest.raises(Invalid):
            parse_signal(text)


@pytest.mark.parametrize(
    ("version", "holds_pilots"),
    [
        ("23.9.6", True),
        ("24.0.6", True),
        ("24.0.7", False),
        ("24.1.1", True),
        ("24.7.2", True),
        ("24.7.3", False),
        ("25.0.1", False),
    ],
)
def test_which_htcondor_holds_a_pilot_after_a_nested_kill(version, holds_pilots):
    assert bool(htcondor_warning(f"$CondorVersion: {version} 2025-01-01 $")) == holds_pilots
