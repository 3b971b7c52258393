"""Packet loss and partitions between two network namespaces, audited as in the chaos test.

The service and the *near* clients are in one namespace, and the *far* clients in the other. Neither has a
route to anywhere else.
"""

import re
import secrets
import subprocess
import sys
import time

import pytest

from bench.chaos.audit import audit_histories
from bench.chaos.clients import RATE_FRACTION_AFTER_QUOTA
from bench.chaos.particles import BANKS
from bench.chaos.processes import ChaosError, ClientProcess
from tests.support.services import wait_until

pytestmark = [pytest.mark.network, pytest.mark.slow]

HOSTS = {"near": "10.77.0.1", "far": "10.77.0.2"}
ADDRESS = f"tcp://{HOSTS['near']}:5555"
RATE = 20_000  # particles per second, from each producer

DROP_SOME = "numgen random mod 100 < 5 counter drop"
DROP_ALL = "counter drop"
RESET = "tcp flags & rst == 0 counter reject with tcp reset"  # both ends receive a reset


def run_command(*command, stdin=None):
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True, timeout=20).stdout


class Network:
    def __init__(self):
        self.names = {side: f"persist-{side}-{secrets.token_hex(4)}" for side in HOSTS}

    def build(self):
        near, far = self.names.values()
        for name in near, far:
            run_command("ip", "netns", "add", name)
        run_command(
            "ip", "-n", near, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", far
        )
        for side, name in self.names.items():
            run_command("ip", "-n", name, "address", "add", f"{HOSTS[side]}/30", "dev", "wire")
            for device in "lo", "wire":
                run_command("ip", "-n", name, "link", "set", device, "up")
        self.set_rules(DROP_SOME, RESET)  # a kernel may lack either
        self.set_rules()

    def remove(self):
        for name in self.names.values():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, timeout=20)

    def get_prefix(self, side):
        return ["ip", "netns", "exec", self.names[side]]

    def shorten_retransmission_timeout(self):
        run_command(
            "ip", "-n", self.names["near"], "route", "add", HOSTS["far"], "dev", "wire", "rto_min", "20ms"
        )

    def set_rules(self, *rules):
        """Replace the rules for packets that arrive over the wire, at both ends."""
        chain = "type filter hook input priority 0;" + "".join(f' iifname "wire" {rule};' for rule in rules)
        script = f"flush ruleset\ntable ip faults {{ chain arriving {{ {chain} }}; }}\n"
        for side in HOSTS:
            run_command(*self.get_prefix(side), "nft", "-f", "-", stdin=script)

    def count_matched_packets(self):
        rules = "".join(run_command(*self.get_prefix(side), "nft", "list", "ruleset") for side in HOSTS)
        return sum(map(int, re.findall(r"packets (\d+)", rules)))

    def clear_rules(self):
        assert self.count_matched_packets(), "the rules matched no packet"
        self.set_rules()


@pytest.fixture
def network():
    network = Network()
    try:
        network.build()
    except FileNotFoundError:
        pytest.skip("needs `ip`, from iproute2")
    except subprocess.CalledProcessError as error:
        network.remove()
        pytest.skip(f"needs network namespaces and nftables, and so root: {error.stderr.strip()}")
    yield network
    network.remove()


class Traffic:
    """A producer and a blocking consumer on each side."""

    def __init__(self, network, directory):
        self.network = network
        self.directory = directory
        self.clients = {}

    def start(self, service, **options):
        self.service = service
        for role, role_options in (
            ("consumer", {}),
            ("producer", {"quota": 0, "rate": RATE / RATE_FRACTION_AFTER_QUOTA}),
        ):
            for side in HOSTS:
                self.add_client(side, role, **role_options, **options)
            wait_until(lambda: all(c.has_exited() or c.has_joined() for c in self.clients.values()), 30)
        self.wait_for_both_sides()

    def add_client(self, side, role, **options):
        name = f"{side}-{role}"
        prefix = self.network.get_prefix(side)
        self.clients[name] = ClientProcess(
            name, self.directory, role, 0, prefix, address=self.service.address, **options
        )
        return self.clients[name]

    def list_events(self, name, kind):
        return [event[2:] for event in self.clients[name].read_history().events if event[1] == kind]

    def wait_for_delivery(self, name):
        """Waits until particles that a producer pushes from now on have been delivered."""
        pushed = max(self.list_events(name, "pushing"), default=[0])
        wait_until(lambda: max(self.list_events(name, "delivered"), default=[0]) > pushed, 30)

    def wait_for_both_sides(self):
        for side in HOSTS:
            self.wait_for_delivery(f"{side}-producer")

    def finish(self):
        """Stops every process cleanly and audits the logs. Returns the audit's counts."""
        producers = [client for client in self.clients.values() if client.role == "producer"]
        for producer in producers:
            producer.request_close()
        wait_until(lambda: all(producer.has_exited() for producer in producers), 30)
        assert self.service.stop() == 0
        wait_until(lambda: all(client.has_exited() for client in self.clients.values()), 30)
        result = audit_histories([client.read_history() for client in self.clients.values()])
        assert result.problems == []
        assert result.counts["seen"] == result.counts["pushed"] > 0
        return result.counts

    def finish_without_gaps(self):
        counts = self.finish()
        assert (counts["known_gaps"], counts["unknown_gaps"]) == (0, 0)
        assert counts["checked"] == 2 * counts["pushed"]


@pytest.fixture
def traffic(network, tmp_path):
    traffic = Traffic(network, tmp_path)
    yield traffic
    for client in traffic.clients.values():
        client.kill()


def test_packet_loss_and_short_partitions_lose_no_particles_with_curve(network, traffic, serve, tmp_path):
    for name in "service", "client":
        run_command(sys.executable, "-m", "persist", "keygen", tmp_path / name)
    keys = {"key": tmp_path / "service.key_secret", "allow": tmp_path / "client.key"}
    service = serve(BANKS[0], ADDRESS, network.get_prefix("near"), grace=30, **keys)
    traffic.start(service, key=f"{tmp_path}/client.key_secret", service_key=f"{tmp_path}/service.key")

    network.set_rules(DROP_SOME)
    wait_until(lambda: network.count_matched_packets() >= 20, 30)
    traffic.wait_for_both_sides()
    for rule in DROP_ALL, RESET, RESET:
        network.set_rules(rule)
        time.sleep(0.6)
        network.clear_rules()
        traffic.wait_for_both_sides()
    traffic.finish_without_gaps()


def test_dropped_packets_slightly_beyond_grace_period_evict_no_client(network, traffic, serve):
    traffic.start(serve(BANKS[0], ADDRESS, network.get_prefix("near"), grace=1.5, insecure=True))
    network.set_rules(DROP_ALL)
    time.sleep(2.5)
    network.clear_rules()
    traffic.wait_for_both_sides()
    traffic.finish_without_gaps()


@pytest.mark.parametrize("rule", [RESET, DROP_ALL], ids=["connections-reset", "packets-dropped"])
def test_partition_beyond_grace_period_reports_gaps(network, traffic, serve, rule):
    network.shorten_retransmission_timeout()  # TCP drops a silent connection only after several retries
    traffic.start(serve(BANKS[0], ADDRESS, network.get_prefix("near"), grace=1, insecure=True))
    traffic.clients["far-consumer"].evicted_at = time.monotonic()
    network.set_rules(rule)
    # The near side continues once the far producer and consumer have been evicted.
    wait_until(lambda: traffic.list_events("near-consumer", "gap"), 30)
    traffic.wait_for_delivery("near-producer")
    network.clear_rules()
    wait_until(lambda: traffic.list_events("far-consumer", "gap"), 30)
    traffic.wait_for_both_sides()
    counts = traffic.finish()

    far_producer = traffic.clients["far-producer"].read_history().id
    assert [(name, count) for name, _, count in traffic.list_events("near-consumer", "gap")] == [
        (far_producer, None)
    ]
    assert counts["checked"] + counts["in_known_gaps"] == 2 * counts["pushed"]
    assert counts["in_known_gaps"] > 0


def test_auto_falls_back_to_zeromq_across_namespaces(network, traffic, serve):
    """An ipc address is a file, which both sides see. The shared-memory socket belongs to one namespace."""
    traffic.start(serve(BANKS[0], prefix=network.get_prefix("near")), transport="auto")
    for name in traffic.clients:
        assert traffic.list_events(name, "joined")[0][1] == ("shm" if name.startswith("near") else "zmq")

    shm_only_client = traffic.add_client("far", "viewer", transport="shm")
    with pytest.raises(ChaosError, match="Refused: transport shm needs the service on this machine"):
        wait_until(shm_only_client.has_exited, 30)
    traffic.clients.pop(shm_only_client.name).kill()
    traffic.finish_without_gaps()
