"""Short-lived child processes: starting them cheaply, containing them and never waiting for ever."""
