import re
from pathlib import Path

from launch.support import assert_all_gone, launch


def findings(result):
    """(host, verdict, topic, text) for each line of the report."""
    blocks = re.findall(r"^(\S+)\n((?:  .*\n)+)", result.out, re.MULTILINE)
    pattern = r"^  (ok|FAIL) +(\w+) +(.*(?:\n {18}.*)*)"
    return [(host, *line) for host, block in blocks for line in re.findall(pattern, block, re.MULTILINE)]


def test_this_machine():
    Path("train.rec").write_text("abc")
    result = launch("--data-train", "train.rec", command="doctor").ok()
    assert [topic for _, _, topic, _ in findings(result)] == ["login", "versions", "data", "devices"]
    assert result.out.endswith("computes correctly\nNo problems found.\n") and not Path("runs").exists()


def test_each_fault_is_put_to_its_host_with_a_fix(new_net, tmp_path):
    net, data = new_net(4), tmp_path / "data"
    data.mkdir()
    (data / "train.rec").write_text("whole")
    (data / "val.rec").write_text("whole")
    net.hosts[1].sh(f"mount -t tmpfs none {data}; printf wh > {data}/train.rec")
    net.hosts[2].sh(f"ip route add unreachable {net.hosts[0].address}")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/torch.py").write_text("raise OSError('libcudnn.so is missing')")
    (tmp_path / "broken/version.py").write_text("__version__ = '1.13.0+cpu'")
    Path("hosts").write_text("node0\nnode1\nnode2\nnode3:2222\n")
    setup = f"[ $(hostname) != node2 ] || export PYTHONPATH={tmp_path}/broken"
    flags = ("-H", "hosts", "--setup", setup, "--data", data / "train.rec", "--data-val", data / "val.rec")
    result = launch(*flags, command="doctor", on=net.head)
    failed = [(host, topic, text) for host, verdict, topic, text in findings(result) if verdict == "FAIL"]
    expected = [
        ("node1", "data", "2 bytes, but 5 bytes on node0. Copy it again"),
        ("node1", "data", "val.rec: No such file or directory. Copy or mount"),
        ("node2", "versions", "it has torch 1.13.0, but node0 has"),
        ("node2", "links", "can't reach node0 at 10.77.0.1"),
        ("node2", "devices", "libcudnn.so is missing"),
        ("node3", "login", "Check that sshd runs there"),
    ]
    assert [found[:2] for found in failed] == [wanted[:2] for wanted in expected], result.out
    assert all(wanted[2] in found[2] for found, wanted in zip(failed, expected, strict=True)), result.out
    assert result.status == 1 and result.out.endswith("Problems on node1, node2, node3.\n")
    assert_all_gone(net)
