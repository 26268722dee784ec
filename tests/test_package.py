import subprocess
import sys
import zipfile

from helpers import TESTS, Job, summary


def test_the_wheel_works_without_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, TESTS.parent]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    script = "import paceline.cli; print(paceline.cli.__file__); paceline.cli.main()"
    flags = ["--data-train", site / "paceline/demo/val.rec", "--classes", site / "paceline/demo/classes.txt"]
    command = [
        sys.executable,
        "-c",
        script,
        "train",
        *flags,
        "--network",
        "mlp",
        "--max-steps",
        1,
        "--out",
        "run",
    ]
    assert (
        Job(command, {"PYTHONPATH": site, "PYTHONUNBUFFERED": 1}, cwd=tmp_path)
        .finish()
        .ok()
        .out.startswith(str(site))
    )
    assert summary(tmp_path / "run")["status"] == "finished"
    assert "Zalando" in (site / "paceline/demo/LICENSE").read_text()
