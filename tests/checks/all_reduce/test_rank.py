"""The rank script at sizes that no stand-in can afford."""

import json
import os

from checks.all_reduce import rank
from checks.ranks.environment import Seat, placement
from checks.ranks.inside import member


def test_a_rank_shows_that_it_moves_for_each_gib_of_a_large_message(monkeypatch):
    heard, channel = os.pipe()
    monkeypatch.setattr(member, "CHANNEL", channel)
    for name, value in placement(Seat(0, 8), Seat(0, 8), []).items():
        monkeypatch.setenv(name, value)
    script = rank.Rank({"message_mib": 16384})
    script.enter("tensor")
    assert sum(len(block) for _, block in script.pieces("result")) == 16 << 30
    os.close(channel)
    with open(heard) as lines:
        steps = [json.loads(line)["step"] for line in lines]
    assert steps == ["tensor", *(f"tensor: copying, past {gib} GiB" for gib in range(1, 16))]
