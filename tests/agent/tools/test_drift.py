from agent.tools.fleet import drift

USUAL = {"config": "1a2b3c4d", "healthctl": "0.2.0", "nvidia_driver": "580.65.06"}


def shown(versions):
    lines = drift.lines(drift.find(versions))
    return ["".join(part if isinstance(part, str) else part[0] for part in line) for line in lines]


def test_nodes_that_differ_from_most_are_named_and_one_with_no_driver_is_not():
    versions = {f"gpu{n}": USUAL for n in range(1, 7)} | {"cpu1": USUAL | {"nvidia_driver": ""}}
    assert shown(versions) == []
    versions |= dict.fromkeys(["gpu1", "gpu2"], USUAL | {"nvidia_driver": "570.1"})
    versions |= {"gpu3": USUAL | {"config": "ffffffff"}, "gpu4": {}}
    assert shown(versions) == [
        "DIFFERS gpu3: config ffffffff, against 1a2b3c4d on 5 other nodes",
        "DIFFERS gpu4: agent older, against 0.2.0 on 6 other nodes",
        "DIFFERS gpu[1-2]: NVIDIA driver 570.1, against 580.65.06 on 3 other nodes",
    ]


def test_a_fleet_of_all_different_configs_does_not_flood_the_screen():
    lines = shown({f"n{n}": USUAL | {"config": str(n)} for n in range(100)})
    assert lines[5:] == ["DIFFERS 94 more nodes in the config; --json lists them"]
