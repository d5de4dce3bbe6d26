"""Ask a gate whether a job may start, running its active checks if it has any.

Exit code: 0 admit, 2 deny, 3 no answer.
"""

import argparse
import sys

from agent import client, display
from agent.commands import _agent, add_config, add_json, own_job
from agent.errors import UsageError
from agent.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent.gates import Gates


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="prolog, validate or one of the site's own")
    parser.add_argument(
        "--local", action="store_true", help="need no agent: the same policy, on the stored state"
    )
    parser.add_argument(
        "--job", metavar="ID", default=own_job(), help="the job that asks (default: SLURM_JOB_ID)"
    )
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.name.isascii() and arguments.name.replace("-", "").replace("_", "").isalnum()):
        raise UsageError(f"no gate named {arguments.name!r}")
    if arguments.local:
        answer = _agent.in_its_place(
            arguments.config, lambda gates: _ask_here(gates, arguments.name, arguments.job), state="read"
        )
    else:
        try:
            answer = client.post(arguments.config, f"/gate/{arguments.name}", job=arguments.job)
        except client.UnreachableError as error:
            raise UsageError(f"{error}. --local needs no agent") from None
    if arguments.json:
        display.print_json(answer)
    else:
        print(printable(f"DENY {answer['reason']}") if answer["reason"] else "ADMIT", flush=True)
        for objection in answer["objections"]:
            if objection["waived"]:
                print(
                    f"waived ({objection['waived']}): {display.finding_text(objection['finding'])}",
                    file=sys.stderr,
                )
    return 0 if answer["verdict"] == "admit" else 2


async def _ask_here(gates: "Gates", name: str, job: str | None) -> object:
    from agent import reports

    monitor = gates.monitor
    if name not in monitor.config.gates:
        raise UsageError(f"no gate named {name}; there are: {', '.join(monitor.config.gates)}")
    return reports.gate(monitor, await gates.ask(name, act=True, job=job))
