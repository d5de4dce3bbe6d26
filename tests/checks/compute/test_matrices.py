import hashlib
import operator

import pytest

from checks.compute import matrices


@pytest.mark.parametrize(("kind", "output", "exact_to"), [("bf16", "f", 2**24), ("bf16", "bf16", 256)])
def test_known_answers_are_right_and_no_order_of_adding_can_round(kind, output, exact_to):
    size = 1104  # large enough that the numbers must shrink
    patterns = matrices.known(kind, size, output, 0)
    left, right = (matrices.decode(each, matrices.FORMATS[kind]) for each in patterns[:2])
    product = matrices.decode(patterns.product, output)
    for i, j in [(0, 0), (30, 28), (size - 1, size - 1), (31, 1)]:
        one, other = ((rows * 2)[n * size % len(rows) :][:size] for rows, n in ((left, i), (right, j)))
        terms = list(map(operator.mul, one, other))
        assert sum(terms) == product[(j * size + i) % len(product)]
        assert 0 < sum(map(abs, terms)) <= exact_to
    assert size * max(map(abs, left)) * max(map(abs, right)) < 2**24


def test_the_seeded_data_changes_only_with_its_version():
    data = b"".join(
        b"".join(matrices.seeded(form, data_set, 32)[:2])
        for kind, form in matrices.FORMATS.items()
        for data_set in matrices.data_sets(kind)[1:]
    )
    assert (matrices.VERSION, hashlib.sha256(data).hexdigest()[:16]) == (1, "21451b63a5ba1c0a")
