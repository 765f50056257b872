#!/bin/sh
# Starts nats-server. With EVOMESH_API_TOKEN it asks for that token, by way of a file, since arguments are public.
set -eu
if [ -n "${EVOMESH_API_TOKEN:-}" ]; then
  config=$(mktemp)
  printf '%s\n' "$EVOMESH_API_TOKEN" | sed 's/[\\"]/\\&/g; s/.*/authorization { token: "&" }/' >"$config"
  set -- --config "$config" "$@"
fi
exec nats-server "$@"
