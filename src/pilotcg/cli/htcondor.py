"""pilotcg htcondor configure"""

from __future__ import annotations

from pilotcg.base.text import tell
from pilotcg.base.units import parse_number
from pilotcg.batch.htcondor import expressions
from pilotcg.batch.htcondor.configure import configure
from pilotcg.cli.parsing import Parser, checked
from pilotcg.errors import Invalid, PilotcgError, explain
from pilotcg.pilot import Pilot
from pilotcg.policy.keys import Policy


def parser() -> Parser:
    result = Parser(
        "htcondor",
        "Write a startd configuration fragment, a job wrapper and a cron job, for the running manager.",
        "pilotcg htcondor configure condor_config.d",
        'pilotcg htcondor configure condor_config.d --next-wrapper "$PWD/condor_job_wrapper.sh"',
    )
    result.add_argument("action", choices=["configure"])
    result.add_argument("directory", metavar="CONFIG_DIR", help="the startd's LOCAL_CONFIG_DIR")
    result.add_argument("--next-wrapper", metavar="PATH", help="the job wrapper that the startd had before")
    factor = checked(lambda text: parse_number(text, 0.01, 1))
    purpose = "advertise only this part of the memory that can be booked"
    result.add_argument("--memory-factor", metavar="X", type=factor, default=1.0, help=purpose)
    result.add_state_dir()
    return result


def main(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    if not options.directory:
        raise Invalid(
            "CONFIG_DIR is empty. Give the directory that `condor_config_val LOCAL_CONFIG_DIR` prints"
        )
    pilot = Pilot.connect(options.state_dir)
    status = pilot.status(fresh=False)
    policy = Policy.of(status["policy"])
    tell(*expressions.check_all(policy.job_expressions))
    try:
        written = configure(
            options.directory, pilot.state_dir, status, policy, options.next_wrapper, options.memory_factor
        )
    except OSError as error:
        raise PilotcgError(f"cannot write {explain(error)}. Name a directory that the pilot owns") from None
    tell(*(f"wrote {path}" for path in written))
    return 0
