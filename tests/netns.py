"""Test hosts: network namespaces on a bridge that sits in a namespace of its own.

    with Network(2, sshd=True, rate="1gbit") as net:
        subprocess.run(net.head.command("paceline", "launch", "-H", net.hostfile, "true"))

Each host has its own name, addresses and /etc/hosts, and shares the files. `net.head` is one more
host, for the launcher. With `sshd`, a plain `ssh node1` works from every host. The namespaces have
no names, so networks can't collide, and nothing outside them can be reached. They go away with all
their processes on `close()`, or when this process dies.
"""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

SSHD = "/usr/sbin/sshd"

# Runs in the new namespace until its input ends, and then kills what has been started in there.
HOLDER = """
ip link set lo up && echo ready && read _
for round in 1 2; do
    for p in /proc/[0-9]*; do
        [ $p != /proc/$$ ] && [ $p/ns/net -ef /proc/$$/ns/net ] && kill -9 ${p#/proc/}
    done
done 2>/dev/null
"""


@functools.cache
def unavailable(sshd=False):
    """Why this machine can't make test hosts, as a reason to skip; None if it can."""
    for program in ("unshare", "nsenter", "ip", *((SSHD, "ssh", "ssh-keygen") if sshd else ())):
        if not shutil.which(program):
            return f"{program} is not installed (.ci/services installs it)"
    if subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
        return "making network namespaces needs root"
    return None


class Host:
    def __init__(self, name, address=None, interface=None):
        self.name, self.address, self.interface = name, address, interface
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", f"hostname {name}; {HOLDER}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid = self._holder.pid
        self._daemons = []
        with self._holder.stdout as output:
            if output.readline() != b"ready\n":
                raise RuntimeError(f"could not make a namespace for {name}")

    def command(self, *words, cwd=None):
        """The command line that runs `words` on this host, as the very process that is started."""
        folder = cwd or os.getcwd()
        return ["nsenter", f"--target={self.pid}", "-n", "-m", "-u", f"--wdns={folder}", *map(str, words)]

    def sh(self, script):
        """Run shell code on this host, and return what it prints."""
        return subprocess.check_output(self.command("sh", "-ec", script), text=True)

    def daemon(self, *words, **options):
        """Start a process that lasts as long as the host."""
        self._daemons.append(subprocess.Popen(self.command(*words), stdin=subprocess.DEVNULL, **options))
        return self._daemons[-1]

    def processes(self):
        """The live processes on this host as {pid: command line}, apart from those of `daemon()`."""
        own = {self.pid, *(daemon.pid for daemon in self._daemons)}
        namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if int(folder.name) not in own and os.readlink(folder / "ns/net") == namespace:
                    words = (folder / "cmdline").read_text(errors="replace")
                    found[int(folder.name)] = words.replace("\0", " ").strip()
        return found

    def close(self):
        self._holder.stdin.close()
        for process in (self._holder, *self._daemons):
            process.wait()


class Network:
    """`count` hosts named node0, node1 and so on, each with a differently named interface.

    `rate` shapes every link in both directions, as in "100mbit". With `pin`, what sshd starts on host i
    runs on one core. With `resolve` off, each host knows only its own name, as 127.0.1.1.
    """

    def __init__(self, count, sshd=False, rate=None, pin=False, resolve=True, subnet="10.77.0"):
        self.folder = Path(tempfile.mkdtemp(prefix="paceline-net-"))
        self.hostfile = self.folder / "hostfile"
        self.ssh_config = self.folder / "ssh_config"
        self._all = []
        try:
            self.switch = self._add("switch")
            self.switch.sh("ip link add bridge0 type bridge; ip link set bridge0 up")
            self.head = self._add("head", f"{subnet}.254", "uplink")
            self.hosts = [self._add(f"node{i}", f"{subnet}.{i + 1}", f"net{i}") for i in range(count)]
            self.hostfile.write_text("".join(f"{host.name}\n" for host in self.hosts))
            for host in (self.head, *self.hosts):
                self._plug(host, rate, resolve)
            if sshd:
                self._start_sshd(pin)
        except BaseException:
            self.close()
            raise

    def _add(self, *details):
        self._all.append(Host(*details))
        return self._all[-1]

    def _plug(self, host, rate, resolve):
        names = self.folder / f"hosts.{host.name}"
        known = [f"{other.address} {other.name}" for other in (self.head, *self.hosts)]
        names.write_text(
            "\n".join(["127.0.0.1 localhost", *(known if resolve else [f"127.0.1.1 {host.name}"]), ""])
        )
        shape = f"tc qdisc add dev {{}} root tbf rate {rate} burst 256kb latency 20ms" if rate else ":"
        self.switch.sh(f"""
            ip link add to-{host.name} type veth peer name {host.interface} netns {host.pid}
            ip link set to-{host.name} master bridge0 up
            {shape.format(f"to-{host.name}")}""")
        host.sh(f"""
            ip address add {host.address}/24 dev {host.interface}
            ip link set {host.interface} up
            mount --bind {names} /etc/hosts
            {shape.format(host.interface)}""")

    def _start_sshd(self, pin):
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self.folder / key], check=True)
        (self.folder / "known_hosts").write_text(f"* {(self.folder / 'host_key.pub').read_text()}")
        self.ssh_config.write_text(
            "".join(f"Host {host.name}\n  HostName {host.address}\n" for host in self.hosts)
            + f"Host *\n  IdentityFile {self.folder}/user_key\n"
            + f"  UserKnownHostsFile {self.folder}/known_hosts\n"
        )
        # An empty home keeps this machine's shell start-up files out of the logins.
        (self.folder / "home").mkdir()
        (self.folder / "sshd_config").write_text(
            f"HostKey {self.folder}/host_key\nAuthorizedKeysFile {self.folder}/user_key.pub\n"
            f"StrictModes no\nUsePAM no\nPidFile none\nSetEnv HOME={self.folder}/home\n"
        )
        os.makedirs("/run/sshd", exist_ok=True)
        for host in (self.head, *self.hosts):
            host.sh(f"mount --bind {self.ssh_config} /etc/ssh/ssh_config")
        cores = sorted(os.sched_getaffinity(0))
        for index, host in enumerate(self.hosts):
            self.start_sshd(host, prefix=("taskset", "-c", cores[index % len(cores)]) if pin else ())

    def start_sshd(self, host, *options, prefix=()):
        """Start an sshd on `host`, such as a second one with "-p", "2222", and wait until it listens."""
        with tempfile.NamedTemporaryFile("r", dir=self.folder) as log:
            daemon = host.daemon(
                *prefix, SSHD, "-D", "-E", log.name, "-f", self.folder / "sshd_config", *options
            )
            while "Server listening on 0.0.0.0" not in (said := Path(log.name).read_text()):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    raise RuntimeError(f"sshd ended with status {daemon.wait(0.005)}: {said}")

    def cut(self, host):
        """Drop the host's packets without telling either end, as a failed switch does."""
        self.switch.sh(f"ip link set to-{host.name} nomaster")

    def mend(self, host):
        self.switch.sh(f"ip link set to-{host.name} master bridge0")

    def close(self):
        while self._all:
            self._all.pop().close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
