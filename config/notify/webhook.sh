#!/bin/sh
# [notify] command: post the event to a webhook, as JSON. Its `text` is what Slack and Mattermost show.
#
#   [notify]
#   command = ["/usr/share/healthctl/notify/webhook.sh", "/etc/healthctl/webhook-url"]
#
# The address is a secret, so it comes from a file that only root can read, and is on no command line.
set -eu

url=$(tr -d '[:space:]' <"${1:?name the file that holds the address}")
body=$(mktemp)
trap 'rm -f "$body"' EXIT
cat >"$body"
printf 'url = "%s"\n' "$url" | curl -q --silent --show-error --fail --max-time 8 --retry 2 --config - \
    --header 'Content-Type: application/json' --data-binary "@$body" --output /dev/null
