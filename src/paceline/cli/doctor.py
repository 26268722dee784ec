"""`paceline doctor`: check that hosts are ready for a job."""

from paceline.config.launch import DoctorOptions, LaunchOptions, split_command_line
from paceline.errors import InputError
from paceline.launch import doctor
from paceline.launch.job import describe_job
from paceline.launch.launchers import choose


def run(argv: list[str]) -> int:
    flags, rest = split_command_line(DoctorOptions, argv, "doctor")
    if rest:
        raise InputError(f"what is '{rest[0]}'? Name a hostfile with -H, and each data path with --data.")
    data = flags.pop("data", ())
    name, hosts = choose(LaunchOptions(**flags, num_workers=1))
    if not hosts:
        raise InputError(f"doctor doesn't submit jobs: run it inside a {name} job, or give it a hostfile")
    job = describe_job(LaunchOptions(**flags), doctor.checkup_command(data), name, hosts)
    findings = doctor.examine(job)
    print(doctor.as_text(findings))
    return 0 if all(finding.ok for finding in findings) else 1
