"""Runs one job on a fleet of agents: checks the hosts, starts the processes, and decides on restarts."""

import os
import shlex
import signal
import time

from paceline.errors import InputError, LostContact, PacelineError, Paused
from paceline.launch.agreement import LINK_ADVICE, Wiring, version_conflicts, wire
from paceline.launch.attempt import Attempt, Failure
from paceline.launch.callback import Port
from paceline.launch.fleet import Agent, Fleet, Stopped
from paceline.launch.job import Job
from paceline.launch.launchers import LAUNCHERS
from paceline.launch.link import Message
from paceline.launch.output import counted, notice
from paceline.launch.regroup import Regrouping
from paceline.launch.results import bring_home
from paceline.launch.supervise import on_stop_signals
from paceline.launch.sync import sync_folder

# Bad input, and a command that the shell can't run.
NEVER_RETRIED = (InputError.exit_status, 126, 127)


class Scheduler:
    def __init__(self, job: Job, port: Port | None = None, deadline: float | None = None) -> None:
        """With `port`, someone else copies the folder and starts the agents. `deadline` is the wall time's end."""
        self.job, self._port = job, port
        launcher = LAUNCHERS[job.launcher]()
        left_s = launcher.seconds_left(os.environ) if job.saves else None
        self.deadline = time.time() + left_s if left_s else deadline
        self.fleet = Fleet(job, launcher, port)
        self.restarts = self._failures = 0
        # The newest progress note of each host that keeps a run folder.
        self.progress: dict[Agent, Message] = {}
        self.stopped: Stopped | None = None
        self._last_failure: Failure | None = None

    def run(self) -> int:
        """Run the job to its end. Anything but success is raised."""
        if self.job.options.sync_dst_dir and not self._port:
            sync_folder(self.job)
        with on_stop_signals(self.fleet.interrupt), self.fleet:
            regrouping = Regrouping(self.fleet, can_add_hosts=not self._port)
            wiring = self._prepare()
            workers, hosts = (
                counted(len(self.job.roles()["worker"]), "worker"),
                counted(len(self.fleet.agents), "host"),
            )
            self.job.make_log_dir()
            notice(f"starting {workers} on {hosts}, with logs in {self.job.log_dir}")
            while ending := self._attempt(wiring):
                wiring = self._restart(regrouping, *ending)
            self._collect_results()
        return 0

    def _agents(self) -> list[Agent]:
        return [self.fleet.agents[host] for host in self.fleet.job.busy_hosts()]

    def _prepare(self) -> Wiring:
        self.fleet.connect()
        if problems := self.fleet.problems():
            raise PacelineError(problems)
        self.fleet.show_login_output()
        if conflicts := version_conflicts(self._agents(), self.job.version):
            raise InputError("\n".join(f"{agent.label}: {conflict}" for agent, conflict in conflicts.items()))
        wiring = wire(self.fleet, self._agents())
        if wiring.broken:
            raise PacelineError(
                "".join(f"{a.label}: {what}\n" for a, what in wiring.broken.items()) + LINK_ADVICE
            )
        return wiring

    def _attempt(self, wiring: Wiring) -> tuple[PacelineError, set[int]] | None:
        """None if the job is done. Else what to raise if it can't restart, and the workers that are leaving."""
        attempt = Attempt(self.fleet, self.job.log_path())
        attempt.start(wiring, self.restarts, self.deadline)
        failure, retry = None, False
        try:
            failure = attempt.watch()
            if retry := bool(failure and not attempt.has_paused and self._is_worth_retrying(failure)):
                self.stopped = attempt.kill()
            else:
                why = failure.headline if failure and not attempt.has_paused else None
                self.stopped = attempt.stop(signal.SIGTERM, why)
        except Stopped as stopped:
            self.stopped = stopped
            attempt.stop(signal.SIGINT if stopped.signum == signal.SIGINT else signal.SIGTERM)
        notes = attempt.notes["progress"]
        self.progress |= {process.agent: note for process, note in notes.items()}
        for agent in attempt.leaving:
            agent.problem = agent.problem or "it was told to stop"

        if attempt.has_paused:
            paused = Paused(f"the job has saved and stopped. To go on: {self._command_to_go_on()}")
            reasons = attempt.notes["stopping"]
            leaving = {process.index for process, reason in reasons.items() if reason == "signal"}
            if (
                self.stopped
                or "deadline" in reasons.values()
                or not (leaving or attempt.leaving)
                or not self.job.max_restarts
            ):
                raise paused
            return paused, leaving
        if self.stopped and (retry or not failure):
            raise self.stopped
        if not failure:
            return None
        error = PacelineError(failure.headline + failure.details)
        error.exit_status = failure.status
        if not retry:
            raise error
        notice(str(error))
        self._failures += 1
        return error, set()

    def _is_worth_retrying(self, failure: Failure) -> bool:
        before, self._last_failure = self._last_failure, failure
        if self._failures >= self.job.max_restarts or failure.status in NEVER_RETRIED:
            return False
        if failure.status == LostContact.exit_status or failure.status > 128:
            return True
        # `paceline train` says by its status whether a restart can help. Of another command, a repeat tells.
        return not self.job.saves and (before is None or _gist(before) != _gist(failure))

    def _restart(self, regrouping: Regrouping, error: PacelineError, leaving: set[int]) -> Wiring:
        while True:
            regrouping.regroup(leaving)
            leaving, count, agents = set(), len(self.fleet.job.roles()["worker"]), self._agents()
            if count < (self.job.options.min_workers or 1):
                if count:
                    notice(f"only {counted(count, 'worker')} would be left, which is under --min-workers")
                raise error
            try:
                unfit = (
                    version_conflicts(agents, self.job.version) or (wiring := wire(self.fleet, agents)).broken
                )
            except PacelineError as trouble:
                if isinstance(trouble, Stopped) or not any(agent.problem for agent in agents):
                    raise
                notice(str(trouble))
                continue
            for agent, reason in unfit.items():
                notice(f"going on without {agent.label}: {reason}")
                agent.problem = reason
            if not unfit:
                self.restarts += 1
                notice(
                    f"restart {self.restarts}: {counted(count, 'worker')} on {', '.join(a.label for a in agents)}"
                )
                return wiring

    def _command_to_go_on(self) -> str:
        words = ["paceline", "launch", *self.job.typed]
        out = next((note["out"] for note in self.progress.values() if note["is_default"]), None)
        if out and len(self.job.commands["worker"]) == 1:
            words[-1] += f" --out {shlex.quote(out)}"
        elif out:
            words += ["--out", out]
        return shlex.join(words)

    def _collect_results(self) -> None:
        holders = [agent for agent in self._agents() if agent in self.progress]
        for agent in holders:
            try:
                return bring_home(self.fleet, agent, self.progress[agent])
            except Stopped:
                raise
            except (PacelineError, OSError) as error:
                notice(f"can't copy the results: {error}")
        if holders:
            raise PacelineError(
                f"the run has finished, but its results are only on {holders[0].label}, "
                f"in {self.progress[holders[0]]['folder']}"
            )


def _gist(failure: Failure) -> tuple[int, list[str]]:
    """The status, and the last line that the process printed."""
    return failure.status, failure.details.splitlines()[-2:-1]
