"""What the commands other than the daemon do: burn-in, snapshots, fleet, init, doctor, setup, diagnose, explain."""
