"""Stand-ins for `fio` and `elbencho`, which move no data. The lab runs the real fio."""

import json
import os

_SCRIPT = """#!/bin/sh
echo "$*" >>"$0.calls"
for word; do
    case $previous in --csvfile) table=$word ;; esac
    case $word in --write | --read) direction=${word#--} ;; */proc/self/fd/*)
        readlink "${word#--filename=}" >>"$0.files" ;;
    esac
    previous=$word
done
while [ -e "$0.hold" ]; do sleep 0.05; done
. "$0.answer"
"""
_COLUMNS = (
    "ISO date,label,path type,threads,operation,time ms [last],MiB/s [first],MiB/s [last],MiB [last],command"
)


def fio_report(mb_per_second=6000, iops=900_000, error=0, moved=1 << 40):
    sums = {"io_bytes": moved, "bw_bytes": round(mb_per_second * 1e6), "iops": float(iops), "runtime": 15000}
    job = {"jobname": "job", "groupid": 0, "error": error, "read": sums, "write": sums}
    return json.dumps({"fio version": "fio-3.33", "jobs": [job]}, indent=2)


def elbencho_table(operation, mib_per_second=2000, mib=1 << 20):
    return f"{_COLUMNS}\n2026-01-05T10:00:00+0000,,file,32,{operation},8192,9999,{mib_per_second},{mib},x\n"


class Tool:
    def __init__(self, node, name):
        self.node, self.program = node, node.write(f"bin/{name}", _SCRIPT)
        self.program.chmod(0o755)
        node.env["PATH"] = os.pathsep.join([str(self.program.parent), node.env["PATH"]])
        if name == "fio":
            self.answer(fio_report())
        else:
            tables = (f"{d}) echo '{elbencho_table(d.upper())}' ;;" for d in ("write", "read"))
            node.write(f"{self.program}.answer", f'case $direction in {" ".join(tables)} esac >>"$table"')

    def answer(self, stdout):
        self.node.write(f"{self.program}.answer", f"cat <<'END'\n{stdout}\nEND\n")

    def hold(self):
        self.program.with_suffix(".hold").touch()

    def calls(self):
        return [line.split() for line in self._lines(".calls")]

    def files(self):
        """Where the descriptors that it was given lead."""
        return self._lines(".files")

    def _lines(self, suffix):
        journal = self.program.with_suffix(suffix)
        return journal.read_text().splitlines() if journal.exists() else []
