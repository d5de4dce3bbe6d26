import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from agent.daemon.exposition import EOF, PagePart
from checks import Metric

HEAT, ERRORS = Metric("heat", "Degrees."), Metric("errors_total", "So far.", "counter")

samples = st.builds(
    lambda metric, value, label: metric(value, part=label),
    st.sampled_from([HEAT, ERRORS]),
    st.sampled_from([0, 1, 2.5, 1e21, math.inf, math.nan]),
    st.sampled_from(["a", "b 1", '"} 7', "back\\slash"]),
)
pages = st.dictionaries(st.sampled_from(["gpu", "nvme"]), st.lists(samples, max_size=3))


def text(page, open_metrics=False):
    section = PagePart(open_metrics)
    section.update(page)
    return section.text


def read(page, open_metrics=False):
    if open_metrics:
        families = openmetrics.text_string_to_metric_families((text(page, True) + EOF).decode())
    else:
        families = text_string_to_metric_families(text(page).decode())
    return [(s.name, s.labels, s.value) for family in families for s in family.samples]


@given(st.lists(pages, max_size=5), st.booleans())
def test_a_page_shows_nothing_of_those_before_it(history, open_metrics):
    section = PagePart(open_metrics)
    for page in history:
        halved = {check: [s.metric(s.value / 2, **s.labels) for s in group] for check, group in page.items()}
        for each in (page, halved, page):
            section.update(each)
            assert section.text == text(each, open_metrics)


@pytest.mark.parametrize("open_metrics", [False, True])
def test_each_value_stands_beside_its_own_labels_and_each_series_once(open_metrics):
    page = {
        "gpu": [HEAT(40, part='"} 7'), ERRORS(3, part="a"), HEAT(41, part='"} 7')],
        "nvme": [HEAT(-1.5, part="a", __reserved="x")],
    }
    assert read(page, open_metrics) == [
        ("healthctl_heat", {"check": "gpu", "part": '"} 7'}, 40),
        ("healthctl_heat", {"check": "nvme", "part": "a"}, -1.5),
        ("healthctl_errors_total", {"check": "gpu", "part": "a"}, 3),
    ]
