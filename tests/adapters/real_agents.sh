#!/usr/bin/env bash
# Runs a command, by default the tests of `wrap` with the real Pi and Codex, where there is no network but loopback.
# It needs Node 22.19 or later, `unshare` and `ip`. AGENTS names a folder in which the two are kept between runs.
set -euo pipefail
cd "$(dirname "$0")/../.."

agents=${AGENTS:-build/agents}
if [ ! -x "$agents/node_modules/.bin/codex" ]; then
  npm install --prefix "$agents" --ignore-scripts --no-audit --no-fund @earendil-works/pi-coding-agent@1.11 @openai/codex@0.177
fi
[ $# -gt 0 ] || set -- pytest -m agents -n 0 tests/adapters/test_wrapped_agents.py
as_root=$([ "$(id -u)" = 0 ] || echo --map-root-user)
exec unshare --net $as_root sh -c 'ip link set lo up && exec "$@"' sh \
  env -i PATH="$(realpath "$agents")/node_modules/.bin:$PWD/.venv/bin:$PATH" HOME="$(mktemp -d)" "$@"
