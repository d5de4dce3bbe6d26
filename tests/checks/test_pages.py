"""The pages in docs/checks/ against the checks that they describe."""

import re

import pytest

from agent.config.specs import NODE_WIDE
from checks.catalog import built_in, built_in_types
from tests.node import REPOSITORY, markers


def page(check_type):
    return (REPOSITORY / f"docs/checks/{check_type}.md").read_text()


def examples(check_type):
    return re.findall(r"```toml\n(.*?)```", page(check_type), re.DOTALL)


@pytest.mark.parametrize("check_type", built_in_types())
def test_a_page_lists_exactly_the_settings_of_its_check(check_type):
    table = page(check_type).partition("| Setting | Default |")[2].partition("\n\n")[0]
    keys = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    assert set(re.findall(r"\w+", keys)) == set(built_in(check_type).settings.__struct_fields__) - {NODE_WIDE}


@pytest.mark.slow
@pytest.mark.parametrize("check_type", [name for name in built_in_types() if examples(name)])
def test_a_pages_examples_are_a_valid_config(node, check_type):
    node.configure("\n".join(examples(check_type)))
    done = node.healthctl("config", "validate")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("line", "found"),
    [
        (
            "LustreError: 167-0: fs-OST0001-osc-ffff88: This client was evicted by fs-OST0001; in progress",
            ["KERNEL_FAULT[LUSTRE_EVICTED]"],
        ),
        (
            "LustreError: 16[77]: segfault at 0 ip 0 sp 0 error 4 in This client was evicted by me[4000+10]",
            [],
        ),
    ],
)
def test_a_job_cannot_forge_the_example_of_a_sites_pattern(node, line, found):
    node.configure(*examples("kernel"))
    log = node.write("saved.log", f"[ 1.000000] {line}\n")
    assert markers(node.check("kernel", "--log", log)) == found
