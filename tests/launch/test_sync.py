import os
import shutil
from pathlib import Path

import pytest
from launch.support import labelled, launch

pytestmark = pytest.mark.skipif(not shutil.which("rsync"), reason="rsync is not installed")

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nbm90IGEgcmVhbCBrZXk=\n"
WANTED = {
    "train.py": "x",
    "a b/$(x)\n*.txt": "y",
    "data/runs/1.txt": "z",
    "#odd": "1",
    "notes.md": "-----BEGIN",
}
PRIVATE = {
    **dict.fromkeys(
        [".env", "a b/.env.local", ".git/config", "cluster.pem", "id_ed25519", "runs/a/model.safetensors"],
        "x",
    ),
    **dict.fromkeys(["tools/pyvenv.cfg", "tools/lib/x", "out/metrics.jsonl", "out/config.toml"], "x"),
    "deploy": KEY,
    "account.json": '{"private_key": "' + KEY.replace("\n", "\\n") + '"}',
}


def write(files, root="."):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text)


def contents(root):
    return {str(path.relative_to(root)): path.read_text() for path in Path(root).rglob("*") if path.is_file()}


def test_each_host_gets_the_folder_without_secrets_and_keeps_its_own_files(new_net, tmp_path):
    net, disk = new_net(2), tmp_path / "disk"
    disk.mkdir()
    target = disk / "it's $here"
    for host in net.hosts:
        host.sh(f"mount -t tmpfs none {disk}")
    views = [Path(f"/proc/{host.pid}/root{target}") for host in net.hosts]
    write({"checkpoint": "old", "train.py": "stale"}, views[1])
    write(WANTED | PRIVATE)
    result = launch("-H", net.hostfile, "--sync-dst-dir", target, "pwd", on=net.head).ok()
    assert [line for _, line in labelled(result.out)] == [str(target)] * 2
    assert [contents(view) for view in views] == [WANTED, WANTED | {"checkpoint": "old"}]
    assert (
        result.err.startswith("paceline: copying")
        and "5 files, 0.0 kB" in result.err
        and ".env" in result.err
    )


def test_a_shared_file_system_is_safe(new_net, tmp_path):
    net = new_net(4)
    files = {f"d{n % 40}/e{n % 7}/{n}": str(n) * 500 for n in range(400)}
    write(files)
    for target in (tmp_path / "shared", os.getcwd()):
        launch(
            "-H", net.hostfile, "--log-dir", tmp_path / "logs", "--sync-dst-dir", target, "true", on=net.head
        ).ok()
        assert contents(target) == files


def test_a_destination_inside_the_folder_is_not_copied_into_itself():
    write(WANTED)
    for _ in range(2):
        launch("-n", 1, "--sync-dst-dir", Path("sync").absolute(), "true").ok()
    assert contents("sync") == WANTED


def test_a_hosts_link_to_its_own_data_survives(tmp_path):
    write(WANTED)
    write({"big.rec": "theirs"}, tmp_path / "scratch")
    (tmp_path / "job").mkdir()
    (tmp_path / "job/data").symlink_to(tmp_path / "scratch")
    result = launch("-n", 1, "--sync-dst-dir", tmp_path / "job", "true")
    # Some releases of rsync write through the link, and others refuse to.
    assert result.status == 0 or "--sync-exclude" in result.err
    assert (tmp_path / "job/data/big.rec").read_text() == "theirs"


def test_patterns_change_what_is_copied(tmp_path):
    write(WANTED | PRIVATE | {"runs/b/other": "x"})
    flags = [
        "--sync-include",
        ".git",
        "--sync-include",
        "runs/a/",
        "--sync-exclude",
        "*.txt",
        "--sync-exclude",
        "#*",
    ]
    launch("-n", 1, "--sync-dst-dir", tmp_path / "job", *flags, "true").ok()
    assert set(contents(tmp_path / "job")) == {
        "train.py",
        "notes.md",
        ".git/config",
        "runs/a/model.safetensors",
    }


def test_a_failed_copy_names_the_host(net):
    write(WANTED)
    result = launch("-H", net.hostfile, "--sync-dst-dir", "/proc/none", "touch ran", on=net.head)
    assert result.status == 1 and "node0: could not copy" in result.err
