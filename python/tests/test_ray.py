"""A real cluster of two nodes, in network and PID namespaces of its own, so that it can reach nothing and leaves nothing."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile

import pytest

UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
COUNT = 60


@pytest.mark.skipif(
    importlib.util.find_spec("ray") is None and "QHARDEN_TEST_REQUIRE" not in os.environ,
    reason="Ray is not installed",
)
def test_killing_a_node_loses_no_task():
    unshare = UNSHARE if os.getuid() == 0 else [*UNSHARE, "--map-current-user", "--keep-caps"]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        settings = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        settings |= {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}
        command = [*unshare, sys.executable, __file__]
        ran = subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, timeout=300, check=False
        )
    assert ran.returncode == 0, ran.stderr
    results = json.loads(ran.stdout.splitlines()[-1])
    assert [(number, stdout) for number, stdout, _ in results] == [(n, f"{n}\n") for n in range(COUNT)]
    assert len({node for *_, node in results}) == 2


def run_cluster():
    import fcntl
    import socket
    import struct

    import ray
    from ray.cluster_utils import Cluster

    import qharden.ray

    set_flags, up = 0x8914, 1
    fcntl.ioctl(socket.socket(), set_flags, struct.pack("16sH22x", b"lo", up))
    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    second = cluster.add_node(**node)
    ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
    tasks = (f"import time; time.sleep(0.1); print({n})" for n in range(COUNT))
    results, is_alive = [], True
    for result in qharden.ray.map(qharden.Sandbox(), tasks, chunk_size=3):
        results.append((result.id, result.stdout, result.report["node"]))
        if is_alive and result.report["node"] == second.node_id:
            assert len(results) < COUNT / 2, "the node must die with work left"
            cluster.remove_node(second, allow_graceful=False)
            is_alive = False
    print(json.dumps(results), flush=True)
    os._exit(0)


if __name__ == "__main__":
    run_cluster()
