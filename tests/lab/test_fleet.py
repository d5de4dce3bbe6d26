"""`healthctl fleet` against a real Slurm's idea of a host list and a partition."""

import json

from agent.config import hostlist


def test_host_lists_and_partitions_mean_what_slurm_means(slurm):
    cluster = slurm(nodes=3, conf="PartitionName=pair Nodes=node[1-2]")
    for text in ("gpu[001-072]", "r[1-2]n[08-11,15],login", "n[9-11],n[098-101]"):
        names = cluster.scontrol("show", "hostnames", text).split()
        assert hostlist.expand(text) == names
        assert sorted(cluster.scontrol("show", "hostnames", hostlist.compress(names)).split()) == sorted(
            names
        )

    first, second, _ = cluster.nodes
    first.configure("[checks.host]")
    first.serve()
    first.update("NodeAddr=127.0.0.1")
    second.update("NodeAddr=127.0.1.2")
    overview = json.loads(first.healthctl("fleet", "-p", "pair", "--port", first.port, "--json").stdout)
    assert [(row["nodes"], row["verdict"]) for row in overview["grid"]] == [("node1", "admit")]
    assert overview["unreachable"] == [{"nodes": "node2", "count": 1, "why": "connection refused"}]
    misspelt = first.healthctl("fleet", "--partition", "pear")
    assert (misspelt.returncode, "no node in a partition named pear" in misspelt.stderr) == (3, True)
