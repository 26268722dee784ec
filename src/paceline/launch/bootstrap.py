"""The shell code that gets a host from a bare login to one of Paceline's modules."""

import shlex
from collections.abc import Mapping

from paceline.launch.job import Job


def remote_path(path: str) -> str:
    """A path as one shell word. A leading ~ is the home folder on the host that reads it."""
    if path == "~" or path.startswith("~/"):
        return '"$HOME"' + shlex.quote(path[1:])
    return shlex.quote(path if not path.startswith("-") else f"./{path}")


def say(text: str) -> str:
    return f"printf '%s\\n' {shlex.quote(text)} >&2"


def module_script(job: Job, module: str, arguments: str = "", folder: str | None = None) -> str:
    """Enter the job's folder, run --setup and become the module. `arguments` is shell code."""
    folder, python = folder or job.folder, remote_path(job.python)
    no_folder = say(f"there is no folder {folder} here, so this host runs in the home folder")
    no_python = say(f"there is no {job.python} here: name this host's interpreter with --python")
    # A relative folder starts from the home folder, as it does for rsync.
    lines = [f"cd 2>/dev/null; cd {remote_path(folder)} 2>/dev/null || {no_folder}"]
    # An interpreter from a module, or a Paceline that isn't installed, doesn't start without these.
    for name in sorted(job.defaults.keys() & {"LD_LIBRARY_PATH", "PYTHONPATH"}):
        lines.append(f'[ -n "${name}" ] || export {name}={shlex.quote(job.defaults[name])}')
    if setup := job.options.setup:
        lines.append(f"eval {shlex.quote(setup)} >&2 </dev/null || {{ {say('--setup failed')}; exit 1; }}")
    lines.append(f"command -v {python} >/dev/null || {{ {no_python}; exit 127; }}")
    lines.append(f"exec {python} -P -m paceline.launch.{module} {arguments}".rstrip())
    if not setup:
        return "\n".join(lines)
    # `module` exists only in a login shell, whose profile may replace the PATH that was inherited.
    login = "\n".join(["PATH=$PATH:$1; shift", *lines])
    return f'exec bash -lc {shlex.quote(login)} bash "$PATH"'


def agent_script(job: Job, slot: str = "") -> str:
    """With `slot`, shell code for the host's name, @number or @any, the agent calls back."""
    return module_script(job, "agent", f"{job.options.heartbeat_timeout:g} {slot}")


def for_standard_input(script: str, secrets: Mapping[str, str] | None = None) -> str:
    """The script as a shell should read it from a pipe: in one piece, leaving the pipe to the module.

    Sent this way it needs no quoting for the user's login shell, and `secrets` are on no command line.
    """
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in (secrets or {}).items())
    return f"{{\n{exports}{script}\n}}\n"
