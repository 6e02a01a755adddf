#!/bin/sh
# The HTTP API with curl. A request that names no model gets the first that is served.
set -eu
url=${NIBBLE_URL:-http://127.0.0.1:8000}

call() {
  path=$1
  shift
  curl --silent --show-error --fail-with-body --no-buffer "$url$path" \
    -H "Authorization: Bearer ${NIBBLE_API_KEY:-none}" -H 'Content-Type: application/json' "$@"
  echo
}

call /v1/models

call /v1/chat/completions -d '{
  "messages": [{"role": "user", "content": "What is the capital of France?"}],
  "max_tokens": 16, "temperature": 0}'

# A stream of server-sent events.
call /v1/completions -d '{"prompt": "One, two, three,", "max_tokens": 4, "stream": true}'

# The reply is one of these.
call /v1/chat/completions -d '{
  "messages": [{"role": "user", "content": "Is ice cold?"}],
  "structured_outputs": {"choice": ["yes", "no"]}}'
