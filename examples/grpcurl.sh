#!/bin/sh
# The gRPC API with grpcurl, which learns it from the server by reflection.
set -eu
address=${NIBBLE_GRPC_ADDRESS:-127.0.0.1:50051}

call() {
  grpcurl -plaintext -H "authorization: Bearer ${NIBBLE_API_KEY:-none}" -d "$2" \
    "$address" "nibble.v1.Inference/$1"
}

call GetModelInfo '{}'

call Generate '{
  "chat": {"messages": [{"role": "user", "content": "What is the capital of France?"}]},
  "max_tokens": 16, "temperature": 0}'

call GenerateStream '{"text": "One, two, three,", "max_tokens": 4}'
