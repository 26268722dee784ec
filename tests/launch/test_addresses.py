import shutil

import pytest
from launch.support import PRINT_ENVIRONMENT, column, environments, launch


def add_network(net, name, addresses):
    """A second network, with an interface of this name on each host."""
    net.switch.sh(f"ip link add {name} type bridge; ip link set {name} up")
    for host, address in zip(net.hosts, addresses, strict=True):
        port = f"{name}-{host.name}"
        net.switch.sh(
            f"ip link add {port} type veth peer name {name} netns {host.pid}; ip link set {port} master {name} up"
        )
        host.sh(f"ip address add {address}/24 dev {name}; ip link set {name} up")


def addresses(net, *flags):
    found = environments(launch("-H", net.hostfile, *flags, *PRINT_ENVIRONMENT, on=net.head))
    assert set(column(found, "MASTER_ADDR")) == {found[0]["PACELINE_ADDRESS"]}
    return column(found, "PACELINE_ADDRESS")


def test_useless_names_and_spare_bridges_are_passed_over(new_net):
    net = new_net(3, resolve=False)
    for number, host in enumerate(net.hosts):
        # Docker's bridge has the same address everywhere. The other is a subnet that leads nowhere.
        for name, address in (("docker0", "172.17.0.1"), ("virbr0", f"192.168.122.{number + 1}")):
            host.sh(f"""
                ip link add {name} type veth peer name {name}-end
                ip address add {address}/24 dev {name}; ip link set {name} up; ip link set {name}-end up""")
    assert addresses(net) == ["10.77.0.1", "10.77.0.2", "10.77.0.3"]


def test_the_override_picks_the_network(new_net):
    net = new_net(2)
    add_network(net, "fast", ["10.78.0.1", "10.78.0.2"])
    assert addresses(net, "--interface", "fast") == ["10.78.0.1", "10.78.0.2"]
    assert (
        addresses(net, "--interface", "10.77.0.0/16")
        == addresses(net, "--interface", "net*")
        == ["10.77.0.1", "10.77.0.2"]
    )
    launch("-H", net.hostfile, "--interface", "net0", "true", on=net.head).refused(
        "node1 has no", "net1 (10.77.0.2)"
    )


def test_the_network_that_all_share_is_found(new_net):
    net = new_net(2)
    add_network(net, "back", ["10.78.0.1", "10.78.0.2"])
    net.hosts[1].sh("ip route add unreachable 10.77.0.1")
    assert addresses(net) == ["10.78.0.1", "10.78.0.2"]


def test_a_public_address_needs_the_flag(new_net):
    # The namespaces have no route out, so these addresses are the test's own.
    net = new_net(2, subnet="11.0.0")
    launch("-H", net.hostfile, "true", on=net.head).refused("11.0.0.1", "--allow-public-address")
    found = environments(
        launch("-H", net.hostfile, "--allow-public-address", *PRINT_ENVIRONMENT, on=net.head)
    )
    assert column(found, "PACELINE_ALLOW_PUBLIC_ADDRESS") == ["1", "1"]


@pytest.mark.skipif(not shutil.which("nft"), reason="nftables is not installed (.ci/services installs it)")
@pytest.mark.parametrize("walled", [0, 1])
def test_a_firewall_is_named_and_a_port_range_gets_through(new_net, walled):
    net = new_net(2)
    net.hosts[
        walled
    ].sh("""nft 'add table ip wall; add chain ip wall in { type filter hook input priority 0; }
        add rule ip wall in tcp flags == syn tcp dport != { 22, 25000-25009 } reject with tcp reset'""")
    result = launch("-H", net.hostfile, "true", on=net.head)
    assert (
        result.status == 1 and f"can't reach node{walled} at" in result.err and "--port-range" in result.err
    )
    assert addresses(net, "--port-range", "25000-25009") == ["10.77.0.1", "10.77.0.2"]
