"""The agent's HTTP interface, on TCP and on its Unix socket."""
