# shellcheck shell=sh
# What the install scripts of the deb and the rpm share. It is pasted into each, since some run after the
# package's files are gone.

systemd_runs() {
    [ -d /run/systemd/system ]
}

# The package does not own what Python compiled on the node, so it would keep the folders from being removed.
remove_bytecode() {
    [ -d /usr/lib/healthctl ] || return 0
    find /usr/lib/healthctl -name __pycache__ -prune -exec rm -rf {} +
    find /usr/lib/healthctl -type d -empty -delete
}

configure() {
    if [ -e /usr/lib/healthctl/compile-at-install ]; then
        remove_bytecode
        /usr/lib/healthctl/bin/python -I -m compileall -q /usr/lib/healthctl/lib ||
            echo "healthctl could not compile all of its bytecode, and may start slowly" >&2
    fi
    # The package does not own the config either: every site edits it, and dpkg would stop to ask about that.
    if [ -e /etc/healthctl/.setup.sha256 ]; then
        report=$(/usr/bin/healthctl setup)
        echo "$report" | grep '\.new)$' || true
    else
        report=$(/usr/bin/healthctl setup)
        echo "$report" | sed '/^Then:$/,$d'
    fi
}

stop_units() {
    systemd_runs || return 0
    systemctl stop healthctl.socket healthctl.service || true
    systemctl reset-failed healthctl.socket healthctl.service 2>/dev/null || true
}

reload_units() {
    ! systemd_runs || systemctl daemon-reload || true
}

# Usage: restart_agent SYSTEMCTL. The socket is never restarted, so requests wait in it for the new agent.
restart_agent() {
    systemd_runs || return 0
    reload_units
    # An agent that an administrator disabled and stopped must not come back and drain the node.
    systemctl --quiet is-enabled healthctl.service || systemctl --quiet is-active healthctl.service || return 0
    "$1" restart healthctl.service || echo "healthctl did not start; see journalctl -u healthctl" >&2
}
