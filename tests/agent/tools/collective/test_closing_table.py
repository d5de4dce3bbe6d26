import decoding
from agent.tools.collective import topology, views
from agent.tools.collective.model import Conclusion, Hint, Options
from checks.contract.judging import encode
from tests.simulation.fabric import OVER_NICS, Fabric


def with_a_slow_nic():
    options = Options(tests=("all_reduce",), paths=("nvlink", "rails"), message_mib=16384)
    fabric = Fabric((18, 18), options=options, noise=0)
    described = topology.parse(fabric.topology_conf())
    fabric.topology = topology.arrange(fabric.nodes[:-1], fabric.facts, described)
    return fabric.plant("gpu007", "slow", paths=OVER_NICS, rail=2).run()


def test_the_table_in_a_pipe(capsys):
    views.show(with_a_slow_nic())
    assert capsys.readouterr().out == EXPECTED


def test_text_from_a_rank_stays_text(capsys):
    hint = Hint("gpu001", detail="\x1b[2J\nPASS")
    views.show(Fabric((3, 3)).plant("gpu001", "died", hints=(hint,)).run())
    assert "  \\x1b[2J\\nPASS\n" in capsys.readouterr().out


def test_the_json_reads_back_whole():
    found = with_a_slow_nic()
    assert decoding.decode(encode(found), Conclusion) == found


EXPECTED = """\
                              nvlink      rails
group       result  nodes     all_reduce  all_reduce
rack leaf1  FAIL    18        932         96          without gpu007
rack leaf2  PASS    17 of 18  932         96
pod spine   WARN    35 of 36  -           96          without gpu007
whole       WARN    35        -           96          without gpu007
Bus bandwidth in GB/s at 16384 MiB; for rails, of the slowest.

FAIL COLLECTIVE_FAILED[SLOW_NODE]: gpu007, NIC mlx5_2 on rail 2: all_reduce by rail \
was slow with each of gpu[001,016], which pass elsewhere
  with gpu016: reached 48 GB/s on rail 2, 50% of the 96 that like groups reach
  with gpu001: reached 48 GB/s on rail 2, 50% of the 96 that like groups reach

The rack leaf2 is partial: 17 of its 18 nodes are here.
The pod spine is partial: 35 of its 36 nodes are here.

Next steps
  1. gpu007: Check its cables, its NVLink and PCIe links, and whether a GPU is throttled. \
Then run healthctl collective on its rack again.

FAIL: 34 nodes passed in 6 rounds; blamed: gpu007
"""
