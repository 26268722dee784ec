import random

import pytest

from paceline.errors import InputError
from paceline.launch.hosts import Host, parse_lines, read_hostfile
from paceline.launch.machine import share
from paceline.launch.nodelist import expand_counts, expand_hosts
from paceline.launch.placement import place

UUID = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6"


def read(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_hostfile(str(tmp_path / "hosts"))


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a\nb", [Host("a"), Host("b")]),
        ("\ufeff# ours\r\n\r\n  a  # first\r\n\tb\r\n", [Host("a"), Host("b")]),
        ("a\rb\r", [Host("a"), Host("b")]),
        ("me@10.0.0.1:2222 slots=4", [Host("10.0.0.1", "me", 2222, 4)]),
        ("a slots = 2 max-slots=8", [Host("a", slots=2)]),
        ("a\na\nb\nA\n", [Host("a", slots=3), Host("b")]),
        ("a:22\na:23", [Host("a", port=22), Host("a", port=23)]),
        (
            "a 2 all.q@a UNDEFINED\na 1 gpu.q@a 0,1:0,2\nb 4 all.q@b <NULL>",
            [Host("a", slots=3), Host("b", slots=4)],
        ),
        ("me@n[08-10], x", [Host("n08", "me"), Host("n09", "me"), Host("n10", "me"), Host("x")]),
        (f"a gpus={UUID},1", [Host("a", gpus=f"{UUID},1")]),
    ],
)
def test_hostfiles_as_people_write_them(tmp_path, text, hosts):
    assert read(tmp_path, text) == hosts


@pytest.mark.parametrize(
    "line",
    [
        *("-oProxyCommand=x", "me@-oX", "-l@a", "a;id", "$(id)", "`id`", "a|b", "'a'", "a b", "a 4 b", "a\0"),
        *(
            "a:0",
            "a:70000",
            "a:",
            "@a",
            "a slots=0",
            "a slots=x",
            "a slot=2",
            "a gpus=x",
            "10.0.0",
            "10.0.0.256",
        ),
        *("n[3-1]", "n[1-", "n[]", "n[1-999999999]", "n[1-99][1-99]", "x" * 100_000),
    ],
    ids=lambda line: ascii(line[:20]),
)
def test_a_bad_line_is_an_error_with_its_number(tmp_path, line):
    with pytest.raises(InputError, match="hosts, line 3: "):
        read(tmp_path, f"good\n\n{line}\nalso-good\n")


@pytest.mark.parametrize(
    ("content", "cause"), [("# none\n", "names no host"), ("a\n".encode("utf-16"), "UTF-8")]
)
def test_a_useless_file_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_slurm_lists():
    assert expand_hosts("r[1-2]n[9-10,07],login") == [
        "r1n9",
        "r1n10",
        "r1n07",
        "r2n9",
        "r2n10",
        "r2n07",
        "login",
    ]
    assert expand_counts("2(x3),1,4(x2)") == [2, 2, 2, 1, 4, 4]


def test_any_layout_of_a_list_reads_back():
    rng = random.Random(0)
    for _ in range(200):
        hosts = [
            Host(f"h{n}.x-y", rng.choice([None, "me"]), rng.choice([None, 2222]), rng.randint(1, 3))
            for n in range(rng.randint(1, 6))
        ]
        lines = []
        for host in hosts:
            forms = [[host.login] * host.slots, [f"{host.login}\tslots={host.slots}"]]
            for line in rng.choice(forms):
                lines += [
                    rng.choice(["", " "]) + line + rng.choice(["", " ", " # a b"]),
                    rng.choice(["", "#x"]),
                ]
        assert parse_lines(lines, "hosts") == hosts


def test_any_text_gives_harmless_names_or_a_message():
    rng, accepted = random.Random(1), 0
    pieces = [*"ab1-.@:[],= ;$'\"\\`é\t", "slots=", "n[1-3]", "host"]
    for _ in range(5000):
        try:
            hosts = parse_lines(["".join(rng.choices(pieces, k=rng.randint(1, 7)))], "hosts")
        except InputError:
            continue
        accepted += 1
        for word in [word for host in hosts for word in (host.name, host.user) if word]:
            assert word[0].isalnum() and set(word) <= set("abhostln123-.@")
    assert accepted > 100


def names(hosts):
    return "".join(host.name for host in hosts)


@pytest.mark.parametrize(
    ("lines", "n", "s", "workers", "servers", "folded"),
    [
        ("a,b", None, None, "ab", "ab", True),
        ("a,b", 4, 1, "abab", "a", True),
        ("a\na\na\nb\nb\nb", 2, 2, "ab", "ab", True),
        ("a slots=3\nb", 4, 0, "abaa", "", True),
        ("a,b,c,d", 2, 3, "ab", "cdc", False),
    ],
)
def test_placement(lines, n, s, workers, servers, folded):
    placement = place(parse_lines(lines.split("\n"), "hosts"), n, s)
    assert (names(placement.workers), names(placement.servers), placement.folded) == (
        workers,
        servers,
        folded,
    )


def test_shares_cover_everything_once_or_are_single():
    for total in range(1, 10):
        for parts in range(1, 10):
            shares = [list(share(total, parts, index)) for index in range(parts)]
            flat = [thing for one in shares for thing in one]
            assert flat == (list(range(total)) if total >= parts else [n % total for n in range(parts)])
            assert max(map(len, shares)) - min(map(len, shares)) <= 1
