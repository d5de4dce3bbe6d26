"""Starting one process for each GPU, watching them, and finding the one to blame.

A check gives a `Program` to `running.attempt`, and the `Attempt` that comes back to `blame` and `verdict`.
The code that the ranks themselves share is in `inside/`.
"""
