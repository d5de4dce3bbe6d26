"""The kernel's messages, by area. A comment names the file of the source that prints them."""

ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
