import pytest

from agent.tools.explain import look_up


@pytest.mark.parametrize(
    ("words", "marker", "says"),
    [
        ("79", "XID_ERROR[79]", "fallen off the bus"),
        ("xid79", "XID_ERROR[79]", "Power-cycle"),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=python", "XID_ERROR[79]", "fallen off the bus"),
        ('hc: XID_ERROR[45]: "caused by previous Xid 79"', "XID_ERROR[45]", "channels"),
        ("999", "XID_ERROR[999]", "Xid catalog"),
        ("XID_ERROR[999]", "XID_ERROR[999]", "Xid catalog"),
        ("12028", "SXID_ERROR[12028]", "fails when its line says Fatal"),
        ("SXid 20034", "SXID_ERROR[20034]", "link went down"),
    ],
)
def test_an_xid_is_explained_however_it_is_spelt_and_listed_or_not(words, marker, says):
    [[reason]] = (section.reasons for section in look_up(words))
    assert reason("", "").marker == marker
    assert says in reason.meaning + reason.action


def test_what_doctor_finds_is_explained():
    [[reason]] = (section.reasons for section in look_up("INSTALL[HOLDS_JOBS]: without nohold"))
    assert ("holds a job" in reason.meaning, "SchedulerParameters" in reason.action) == (True, True)
    assert all(reason.meaning and reason.action for reason in look_up("doctor")[0].reasons)
