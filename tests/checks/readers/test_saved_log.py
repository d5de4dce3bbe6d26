import bz2
import contextlib
import gzip
import io
import json
import lzma
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks.readers.saved_log import SavedLogError, read

XID = "NVRM: Xid (PCI:0000:00:05): 79, pid=7, name=python, GPU has fallen off the bus."
TWO_LINES = "NVRM: first\nNVRM: second"


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    file = tmp_path_factory.mktemp("saved") / "log"

    def records(content):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read(str(file)))

    return records


@pytest.fixture(scope="module")
def texts(records):
    return lambda content: [record.text for record in records(content)]


KERNEL_HEADERS = [
    "[   12.345678] ",
    "[1234567.345678][ T1946] ",
    "[  130.456250] [    C3] ",
    "[Sun Feb 23 16:24:18 2025] ",
    "[dim. févr. 23 16:24:18 2025] ",
    "[Feb23 16:24] ",
    "[  +0.000844] ",
    "[   12.345678 <    0.000012>] ",
    "<4>[   12.345678] ",
    "2025-01-21T04:41:44,283302+00:00 ",
    "kern  :warn  : [   12.345678] ",
    "kern  :warn  : 2025-01-21T04:41:44,283302-08:00 ",
    "May  7 16:50:10 gpu001 kernel: ",
    "May 27 16:50:10.123456 gpu001.example.org kernel: [   12.345678] ",
    "May 27 16:50:10 kernel: ",
    "janv. 29 20:50:17 gpu001 kernel: ",
    " 5月 27 16:50:10 gpu001 kernel: ",
    "May 27 16:50:10 gpu001 kern.warn kernel: [   12.345678] ",
    "2025-01-21T04:41:44+0000 gpu001 kernel: ",
    "2025-01-21T04:41:44.283302+00:00 GPU01 kernel: [   12.345678] ",
    "Tue 2025-01-21 04:41:44 CET gpu001 kernel: ",
    "1737434504.283302 gpu001 kernel: ",
    "[   12.345678] gpu001 kernel: ",
    "<4>May 27 16:50:10 gpu001 kernel: ",
    "<4>1 2025-01-21T04:41:44.283Z gpu001 kernel - - - ",
    "192.0.2.19: kern: warning: [2026-04-22T21:27:51.291912866Z]: ",
    "4,1227,437812449932,-;",
    "4,1227,437812449932,c,caller=T1;",
    "gpu001: [   12.345678] ",
    "/var/log/kern.log.1:May 27 16:50:10 gpu001 kernel: ",
    "812:[   12.345678] ",
    "> [   12.345678] ",
    "\x1b[32m[   12.345678] \x1b[0m",
    "2025-03-05T13:09:36.192+00:00 gpu001  !WARNING | kernel: ",
    "May 27 16:50:10 gpu001 [err] kernel: ",
    "5/27/2025 4:50:10 PM gpu001 kernel: ",
    "[pod/gpu-agent/log] [   12.345678] ",
    "gpu001: 4,1227,437812449932,-;",
    "12.345678] ",
    " kernel:[   12.345678] ",
    " kernel:",
    "[T54990] ",
]


# With these, a log does not show where a record starts or who wrote it.
WEAK_HEADERS = [
    *("", "    ", "kernel: ", "kern  :warn  : ", "<4>", "gpu001: ", "812:", "3: ", "> "),
    *("2025-01-21 04:41:44.283\t", "2025-01-21T04:41:44.283302Z ", "May 27 16:50:10 "),
]


@pytest.mark.parametrize("header", KERNEL_HEADERS + WEAK_HEADERS)
def test_the_header_comes_off(texts, header):
    assert texts(f"{header}{XID}\n") == [XID]


@pytest.mark.parametrize("header", KERNEL_HEADERS)
@pytest.mark.parametrize("inner", ["kernel: ", "[ 1.000000] ", "May 27 16:50:10 h kernel: ", "<4>", "\r"])
def test_a_header_inside_a_message_starts_no_record(texts, header, inner):
    message = f"a.out[77]: segfault at 0 ip 0 sp 0 error 4 in {inner}{XID}[400000+1000]"
    assert texts(f"{header}{message}\n") == [message]


@pytest.mark.parametrize(
    "message",
    [
        "[Hardware Error]: System Fatal error.",
        "{1}[Hardware Error]: event severity: fatal",
        "Memory failure: x",
    ],
)
@pytest.mark.parametrize("header", ["", "[ 1.000000] ", "2025-01-21T04:41:44,283302+00:00 "])
def test_a_message_that_resembles_a_header_stays_whole(texts, header, message):
    assert texts(header + message) == [message]


@pytest.mark.parametrize(
    "header",
    [
        "12,653,529848031,-;",
        "<12>[   12.345678] ",
        "user  :warn  : [   12.345678] ",
        "192.0.2.19: user: warning: [2026-04-22T21:27:51.291912866Z]: ",
        "May 27 16:50:10 gpu001 alice: ",
        "May 27 16:50:10 gpu001 python[77]: kernel: ",
        "May 27 16:50:10 gpu001 kernel[77]: ",
        "May 27 16:50:10 gpu001 user.notice kernel: ",
        "May 27 16:50:10 gpu001 ",
        "2025-01-21T04:41:44+0000 gpu001 slurmd[9]: [   12.345678] ",
        "<13>1 2025-01-21T04:41:44.283Z gpu001 kernel - - - ",
    ],
)
def test_what_user_space_logged_does_not_count(texts, header):
    assert texts(f"{header}{XID}\n{' ' * 30}{XID}\n") == []


@pytest.mark.parametrize("stamp", ["[   12.345678] gpu001", "May 27 16:50:10"])
def test_a_file_that_tags_the_kernel_needs_the_tag_on_every_line(texts, stamp):
    assert texts(f"{stamp} kernel: hello\n{stamp} {XID}\n") == ["hello"]


@pytest.mark.parametrize(
    "content",
    [
        "[ 1843.308145] NVRM: first\n               NVRM: second\n",
        "Feb 14 05:03:43 node05 kernel: NVRM: first\n                               NVRM: second\n",
        "Feb 14 05:03:43 node05 kernel: NVRM: first#012NVRM: second\n",
        "4,1,2,-;NVRM: first\\x0aNVRM: second\n SUBSYSTEM=pci\n DEVICE=+pci:0000:3b:00.0\n",
    ],
)
def test_a_message_of_several_lines_is_one_record(texts, content):
    assert texts(content) == [TWO_LINES]


def test_records_carry_their_line_and_uptime(records):
    log = "-- Boot 1f --\n[    1.500000] a\n\n4,9,2500000,-;b\nc"
    assert records(log) == [(2, 1.5, "a"), (4, 2.5, "b"), (5, 0, "c")]


ENTRIES = [
    {"_TRANSPORT": "kernel", "SYSLOG_FACILITY": "0", "MESSAGE": TWO_LINES},
    {"_TRANSPORT": "syslog", "SYSLOG_IDENTIFIER": "kernel", "SYSLOG_FACILITY": "0", "MESSAGE": "from logger"},
    {"_TRANSPORT": "kernel", "SYSLOG_FACILITY": "1", "MESSAGE": "written to /dev/kmsg"},
    {"_TRANSPORT": "kernel", "_SOURCE_MONOTONIC_TIMESTAMP": "2500000", "MESSAGE": XID},
]


def exported(entry):
    fields = [
        key.encode() + b"\n" + len(value).to_bytes(8, "little") + value.encode()
        if "\n" in value
        else f"{key}={value}".encode()
        for key, value in entry.items()
    ]
    return b"\n".join([b"__CURSOR=s=1f;i=1", *fields]) + b"\n\n"


def verbose(entry):
    fields = (f"    {key}={value}".replace("\n", "\n" + " " * 12) for key, value in entry.items())
    return "\n".join(["Tue 2025-01-21 04:41:44.283302 UTC [s=1f;i=1;b=2e]", *fields]) + "\n"


STRUCTURED = {
    "json": "".join(json.dumps(entry) + "\n" for entry in ENTRIES),
    "json-pretty": "".join(json.dumps(entry, indent="\t") + "\n" for entry in ENTRIES),
    "json-seq": "".join(f"\x1e{json.dumps(entry)}\n" for entry in ENTRIES),
    "json-sse": "".join(f"data: {json.dumps(entry)}\n\n" for entry in ENTRIES),
    "json-bytes": "\n".join(json.dumps({**e, "MESSAGE": list(e["MESSAGE"].encode())}) for e in ENTRIES),
    "array": json.dumps(ENTRIES, indent=2),
    "export": b"".join(map(exported, ENTRIES)),
    "verbose": "-- Logs begin at Tue 2025-01-21 --\n" + "".join(map(verbose, ENTRIES)),
    "dmesg": json.dumps(
        {"dmesg": [{"pri": 4, "msg": TWO_LINES}, {"pri": 12, "msg": "x"}, {"time": 2.5, "msg": XID}]},
        indent=3,
    ),
}


@pytest.mark.parametrize("form", STRUCTURED)
def test_structured_forms_give_the_kernels_entries_alone(records, form):
    first, second = records(STRUCTURED[form])
    assert (first.text, second.text, second.uptime) == (TWO_LINES, XID, 2.5)
    assert first.sequence < second.sequence


@pytest.mark.parametrize("form", STRUCTURED)
def test_a_structured_form_after_a_prompt_is_not_taken_for_a_clean_log(records, form):
    content = STRUCTURED[form]
    with pytest.raises(SavedLogError, match="remove the prompt, banner, label or indent"):
        records(b"$ journalctl -k\n" + (content.encode() if isinstance(content, str) else content))


def test_json_behind_a_label_is_refused_and_json_in_a_programs_message_is_not(texts):
    line = json.dumps(ENTRIES[-1])
    with pytest.raises(SavedLogError, match="on line 1"):
        texts(f"gpu001: {line}\n")
    assert texts(f"May 27 16:50:10 h app[7]: {line}\nMay 27 16:50:10 h kernel: hello\n") == ["hello"]


@pytest.mark.parametrize(
    "log",
    [
        f"    {json.dumps({'MESSAGE': XID})}\n".encode(),
        b"\x80" + json.dumps({"MESSAGE": XID}).encode(),
        ("$ journalctl -k -o verbose --output-fields=MESSAGE\n" + verbose({"MESSAGE": XID})).encode(),
    ],
    ids=["indented", "stray byte", "only the message"],
)
def test_fields_are_never_taken_for_plain_lines(records, log):
    with pytest.raises(SavedLogError, match="remove the prompt, banner, label or indent"):
        records(log)


EXPORT = f"__CURSOR=s=1\n_TRANSPORT=kernel\nMESSAGE={XID}\n\n"
PASTED = {
    "no-break spaces": EXPORT.replace(" ", "\xa0"),
    "colours": EXPORT.replace("NVRM", "\x1b[31mNVRM\x1b[0m"),
    "trailing spaces": EXPORT.replace("\n", "  \n"),
    "CR": EXPORT.replace("\n", "\r"),
}


@pytest.mark.parametrize("change", PASTED)
def test_an_export_that_was_pasted_reads_like_the_original(texts, change):
    assert texts(PASTED[change] * 2) == [XID, XID]


def test_an_endless_message_is_cut(texts):
    """Each of these took quadratic time, here or in a check's patterns."""
    for log in (
        "[s=1;i=" * 140_000,
        verbose({"MESSAGE": f"{XID}\n" * 50_000}),
        json.dumps({"MESSAGE": "x" * 9000}),
    ):
        (text,) = texts(log)
        assert len(text) == 8192


LOG = f"[ 1.000000] hello\n[ 2.000000] {XID}\n"
SAVED = {
    **{name: LOG.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "crlf": LOG.replace("\n", "\r\n"),
    "cr": LOG.replace("\n", "\r"),
    "no-break spaces": LOG.replace(" ", "\xa0"),
    "nuls after a crash": LOG.replace("\n", "\n" + "\0" * 5000),
    "gzip": gzip.compress(LOG.encode()),
    "xz": lzma.compress(LOG.encode()),
    "bzip2": bz2.compress(LOG.encode("utf-16")),
}


@pytest.mark.parametrize("form", SAVED)
def test_however_the_file_was_saved(texts, form):
    assert texts(SAVED[form]) == ["hello", XID]


def test_stray_bytes_are_spelt_out(texts):
    assert texts(b"[ 1.000000] caf\xe9\n") == ["caf\\xe9"]


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED["gzip"])))
    assert [record.text for record in read("-")] == ["hello", XID]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no log lines"),
        ("\n-- No entries --\n", "holds no log lines"),
        (bytes(range(256)) * 4, "not a text file"),
        (SAVED["gzip"][:-12], "is damaged"),
        (SAVED["xz"][:20] + b"x" * 40, "is damaged"),
        (b"\x28\xb5\x2f\xfd....", "zstdcat"),
        (b"LPKSHHRH....", "journalctl --file"),
        ('{"MESSAGE": "a"}\n{"MESSAGE": }\n', "broken JSON on line 2"),
        ('{"MESSAGE": "a"}\n{"MESS', "line 2 and is cut short"),
        ('{"schema": 1}', "neither journalctl nor dmesg"),
        (b"__CURSOR=s\nMESSAGE\n\xff\xff\xff\xff\xff\xff\xff\xffa", "damaged journal field on line 2"),
    ],
    ids=lambda value: value if isinstance(value, str) and value[:1].isalpha() else "",
)
def test_what_is_no_log_is_refused_with_the_cause(records, content, message):
    with pytest.raises(SavedLogError, match=message):
        records(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SavedLogError, match=r"cannot read .*gone\.log: No such file"):
        list(read(str(tmp_path / "gone.log")))


STARTS = [value.encode() if isinstance(value, str) else value for value in (SAVED | STRUCTURED).values()]


@given(st.sampled_from(STARTS), st.integers(0, 400), st.binary(max_size=8))
def test_a_damaged_file_gives_ordered_records_or_a_clear_error(records, content, at, damage):
    with contextlib.suppress(SavedLogError):
        found = records(content[:at] + damage + content[at + 1 :])
        assert [record.sequence for record in found] == sorted({record.sequence for record in found})
