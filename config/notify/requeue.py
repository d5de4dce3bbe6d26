#!/usr/bin/env python3
"""[notify] command: requeue the jobs on a node whose hardware has failed, so that they do not hang there.

    [notify]
    command = ["/usr/share/healthctl/notify/requeue.py"]

It requeues each batch job that allows it, also one that does not use the failed part.
"""

import json
import subprocess
import sys

event = json.load(sys.stdin)
failed = False
if event["event"] == "failure" and event["hardware"] and not event["waived"]:
    for job in event["jobs"]:
        # The last task of an array has the array's own id, which would requeue every task.
        listing = [
            "squeue",
            "--noheader",
            "--jobs",
            job,
            "--states=running",
            "--Format=JobID:|,JobArrayID:|,BatchFlag:|,Requeue:",
        ]
        for row in subprocess.run(listing, capture_output=True, text=True, check=False).stdout.split():
            number, name, is_batch, may_requeue = row.split("|")
            if (number, is_batch, may_requeue) == (job, "1", "1"):
                failed |= (
                    subprocess.run(["scontrol", "requeue", name.partition("+")[0]], check=False).returncode
                    != 0
                )
sys.exit(failed)
