"""`paceline doctor`: goes through a launch's own steps, and reports on every host instead of stopping."""

import collections
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.errors import PacelineError
from paceline.launch import checkup
from paceline.launch.agreement import LINK_ADVICE, version_conflicts, wire
from paceline.launch.fleet import Agent, Fleet, Stopped
from paceline.launch.job import Job
from paceline.launch.launchers import LAUNCHERS
from paceline.launch.link import Message
from paceline.launch.processes import list_processes, start_request
from paceline.launch.supervise import describe_exit, on_stop_signals

CHECKUP_TIMEOUT_S = 180


@dataclass(frozen=True)
class Finding:
    agent: Agent
    topic: str
    ok: bool
    text: str


def checkup_command(data: Sequence[str]) -> list[str]:
    return [checkup.__name__, *data]


def check_versions(agents: list[Agent], version: str) -> list[Finding]:
    conflicts = version_conflicts(agents, version)
    listed = {
        a: ", ".join(f"{name} {number}" for name, number in a.facts["versions"].items()) for a in agents
    }
    return [Finding(a, "versions", a not in conflicts, conflicts.get(a, listed[a])) for a in agents]


def check_links(fleet: Fleet, agents: list[Agent]) -> list[Finding]:
    if len(agents) < 2:
        return []
    try:
        wiring = wire(fleet, agents, every_pair=True)
    except Stopped:
        raise
    except PacelineError as error:
        # The message starts with the name of the host that it is about.
        culprit = next(
            (a for a in agents if str(error).startswith((f"{a.label} ", f"{a.label}:"))), agents[0]
        )
        return [Finding(culprit, "links", False, str(error))]
    findings = [
        Finding(agent, "links", False, f"{what}. {LINK_ADVICE}") for agent, what in wiring.broken.items()
    ]
    for agent, address in wiring.addresses.items():
        if agent not in wiring.broken:
            peers = len(wiring.addresses) - 1
            text = (
                f"{address} on {agent.facts['addresses'][address]} reaches {peers} of {len(agents) - 1} peers"
            )
            findings.append(Finding(agent, "links", True, text))
    return findings


def check_contents(fleet: Fleet, agents: list[Agent]) -> list[Finding]:
    """Devices and data, as each host's checkup finds them."""
    waiting = {process.agent: process for process in list_processes(fleet) if process.agent in agents}
    ids = {agent: process.id for agent, process in waiting.items()}
    printed: dict[int, list[str]] = collections.defaultdict(list)
    fleet.on_output = lambda message: printed[message["id"]].extend(message["text"].splitlines())
    for agent, process in waiting.items():
        agent.send(start_request(fleet.job, [process], [{}], fleet.key_to_send))
    endings, deadline = {}, time.monotonic() + CHECKUP_TIMEOUT_S
    while waiting and (event := fleet.next_event(deadline)):
        agent, message = event
        if message["type"] in ("exit", "lost") and agent in waiting:
            del waiting[agent]
            endings[agent] = agent.problem or (message["returncode"] and describe_exit(message["returncode"]))
    findings: list[Finding] = []
    amounts: dict[str, tuple[str, Agent]] = {}
    for agent in agents:
        lines = printed[ids[agent]]
        reports = [
            json.loads(line.removeprefix(checkup.MARK)) for line in lines if line.startswith(checkup.MARK)
        ]
        findings += [compared(agent, report, amounts) for report in reports]
        if ending := endings.get(agent, f"didn't end within {CHECKUP_TIMEOUT_S} s"):
            last = "".join(f"\n{line}" for line in lines[-5:] if not line.startswith(checkup.MARK))
            findings.append(
                Finding(agent, "devices", False, f"the check {ending}. Try `import torch` there.{last}")
            )
    return findings


def compared(agent: Agent, report: Message, amounts: dict[str, tuple[str, Agent]]) -> Finding:
    """The report as a finding. Data must have the size that it has on the first host that can read it."""
    if report["ok"] and "path" in report:
        amount, first = amounts.setdefault(report["path"], (report["amount"], agent))
        if amount != report["amount"]:
            return Finding(
                agent, "data", False, f"{report['text']}, but {amount} on {first.label}. Copy it again."
            )
    return Finding(agent, report["topic"], report["ok"], report["text"])


def examine(job: Job) -> list[Finding]:
    """The findings, host by host."""
    fleet = Fleet(job, LAUNCHERS[job.launcher]())
    with on_stop_signals(fleet.interrupt), fleet:
        fleet.connect(patient=True)
        everyone = list(fleet.agents.values())
        findings = [
            Finding(
                a,
                "login",
                not a.problem,
                a.problem or "\n".join([f"runs {a.facts['python']}", *list(a.said)]),
            )
            for a in everyone
        ]
        findings += check_versions([agent for agent in everyone if not agent.problem], job.version)
        # Another release of the agent might not understand what follows.
        fit = [a for a in everyone if not a.problem and a.facts["versions"]["Paceline"] == job.version]
        findings += check_links(fleet, fit)
        findings += check_contents(fleet, [agent for agent in fit if not agent.problem])
    return sorted(findings, key=lambda finding: everyone.index(finding.agent))


def as_text(findings: Sequence[Finding]) -> str:
    lines, previous = [], None
    for finding in findings:
        if finding.agent is not previous:
            lines.append((previous := finding.agent).label)
        text = finding.text.replace("\n", "\n" + " " * 18)
        lines.append(f"  {'ok' if finding.ok else 'FAIL':<6}{finding.topic:<10}{text}")
    troubled = dict.fromkeys(finding.agent.label for finding in findings if not finding.ok)
    lines.append(f"Problems on {', '.join(troubled)}." if troubled else "No problems found.")
    return "\n".join(lines)
