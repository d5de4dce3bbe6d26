"""Ask whether a job may start on this node.

A gate turns the checks' results into admit or deny. The prolog gate is the one that Slurm asks before each job.
The validate gate also runs the active checks, which put load on the hardware and can take minutes.

Exit code: 0 admit, 2 deny, 3 no answer.

Examples:
    # Ask what Slurm's prolog would be told
    healthctl gate prolog
    # Test an idle node after a repair
    healthctl gate validate
"""

import argparse
import sys

from agent import display
from agent.cli.arguments import add_config, add_json, own_job
from agent.cli.commands import _agent
from agent.errors import UsageError
from agent.text import printable
from agent.tools import client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent.daemon.parts import Parts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="GATE", help="prolog, validate or a gate from your config")
    parser.add_argument(
        "--local",
        action="store_true",
        help="decide without the agent, by the same rules and the stored state",
    )
    parser.add_argument(
        "--job", metavar="ID", default=own_job(), help="the job to ask for (default: $SLURM_JOB_ID)"
    )
    add_json(parser)
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.name.isascii() and arguments.name.replace("-", "").replace("_", "").isalnum()):
        raise UsageError(f"no gate named {arguments.name!r}")
    if arguments.local:
        answer = _agent.run_without_agent(
            arguments.config, lambda parts: _ask_here(parts, arguments.name, arguments.job), state="read"
        )
    else:
        try:
            answer = client.post(arguments.config, f"/gate/{arguments.name}", job=arguments.job)
        except client.ForbiddenError as error:
            raise UsageError(f"{error}. Only root may ask; healthctl status shows the gates") from None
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


async def _ask_here(parts: "Parts", name: str, job: str | None) -> object:
    from agent.config.schema import PROLOG
    from agent.drain import fallback

    if name not in (names := parts.node.config.gates):
        raise UsageError(f"no gate named {name}; there are: {', '.join(names)}")
    parts.teller.follow(failures=False)
    answer = await parts.gates.ask(name, act=True, job=job)
    if job and name == PROLOG:
        try:
            fallback.leave_note(parts.node.store, parts.node.config, answer, job)
        except OSError as error:
            display.complain(f"cannot leave the agent a note of this answer: {error}")
    await parts.teller.settle(job)
    parts.teller.stop()
    return parts.reports.of_gate(answer)
