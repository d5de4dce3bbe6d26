"""What the agent keeps across restarts."""
