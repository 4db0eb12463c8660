"""Runs two Ray nodes until standard input closes. Prints their address."""

import sys
from unittest import mock

from ray._private import node
from ray.cluster_utils import Cluster

if __name__ == "__main__":
    with mock.patch.object(node.Node, "start_api_server"):  # it queries cloud metadata services
        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 * 2**20)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
