import signal
import sys

import psutil
import pytest
from helpers import Job, processes_marked, wait_until
from launch.support import LINGER, await_lingering

OWNER = """
import os, sys
from paceline.launch.supervise import run_together
sys.exit(run_together(sys.argv[1:], [os.environ | {"RANK": str(rank)} for rank in range(2)]))
"""


def own(script):
    return Job([sys.executable, "-c", OWNER, "sh", "-c", script])


def test_all_run_and_share_the_output():
    assert sorted(own("echo $RANK").finish().ok().out.split()) == ["0", "1"]


@pytest.mark.parametrize(
    ("end", "status", "said"), [("exit 7", 7, ""), ("kill -SEGV $$", 139, "process 1 was killed by SIGSEGV")]
)
def test_the_first_failure_ends_the_rest(end, status, said):
    result = own(f"if [ $RANK = 1 ]; then {end}; fi; sleep 600").finish(30)
    assert result.status == status and said in result.err


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_nothing_outlives_the_owner(signum):
    job = own(LINGER)
    await_lingering(2)
    job.process.send_signal(signum)
    assert job.finish(30).status == (-9 if signum == signal.SIGKILL else 128 + signum)


def test_a_process_that_ignores_the_signal_is_killed():
    job = own(f"trap '' INT TERM; {LINGER}")
    await_lingering(2)
    job.process.send_signal(signal.SIGINT)
    result = job.finish(30)
    assert (result.status, result.err) == (130, "")


def test_a_finished_command_leaves_no_daemon():
    job = own("(setsid sleep 600 &)")
    job.process.wait(30)
    assert not processes_marked(job.mark)
    job.finish().ok()


def test_a_killed_keeper_takes_its_command_along():
    job = own("sleep 600 & touch up.$RANK; wait")
    await_lingering(2)
    psutil.Process(job.process.pid).children()[0].kill()
    wait_until(lambda: job.process.poll() is not None, 30)
    assert job.finish().status == 137
