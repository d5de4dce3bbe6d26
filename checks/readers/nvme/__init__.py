"""NVMe drives: `controllers` finds them, `admin` talks to them, and `pages` decodes what they say."""
