"""No public name of a release goes. New ones fail nothing."""

from tests.released import names
from tests.released.nodes import FIXTURES


def assert_kept(stem, found):
    lists = sorted(FIXTURES.glob(f"*/names/{stem}.txt"))
    assert lists
    for file in lists:
        gone = names.gone(file.read_text().splitlines(), found)
        assert not gone, "\n".join([f"released in {file.parents[1].name}, and gone now:", *gone])


def test_commands_flags_reasons_exit_codes_json_routes_metrics_config_keys_and_leases(node):
    for stem, found in names.of_the_command(node):
        assert_kept(stem, found)


def test_the_plugin_api_and_what_the_checks_declare():
    assert_kept("package", names.of_the_package())


def test_a_call_may_need_less_than_it_did_but_not_more():
    released = ["api f() needs no more than a b", "api f() takes a in place 1"]
    assert names.gone(released, {"api f() needs no more than a", released[1], "api g"}) == []
    assert (
        names.gone(released, {"api f() needs no more than a b c", "api f() takes a in place 2"}) == released
    )
