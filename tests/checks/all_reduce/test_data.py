"""The ranks' data, at sizes of group that no stand-in can afford."""

from array import array

import pytest

from checks.all_reduce.data import Chunks, Sums


def elements(data, buffer):
    return array("f", b"".join(block for _, block in data.blocks(buffer)))


@pytest.mark.parametrize("ranks", [128, 129, 1152, 40_000])
def test_every_sum_is_exact_in_float32(ranks):
    data = Sums(5, ranks, 70_000)
    result = elements(data, "result")
    assert max(result) < 2**24
    for position in (0, result.index(max(result)), 69_999):
        assert result[position] == sum(data.share(rank, position) for rank in range(ranks))
        assert elements(data, "source")[position] == data.share(5, position)


def test_among_1152_ranks_a_missing_share_names_its_rank():
    data = Sums(0, 1152, 1 << 18)
    assert data.absent("result", 9, data.share(1100, 9)) == 1100


def test_a_chunk_is_what_its_sender_sends_and_no_other_senders():
    chunk, ranks = 224, 1152
    sent, received = (
        elements(Chunks(3, ranks, 1 << 18), "source"),
        elements(Chunks(900, ranks, 1 << 18), "result"),
    )
    assert len(sent) == chunk * ranks
    assert sent[900 * chunk : 901 * chunk] == received[3 * chunk : 4 * chunk]
    assert len(set(sent[::chunk])) == len(set(received[::chunk])) == ranks
