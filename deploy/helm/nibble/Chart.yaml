apiVersion: v2
name: nibble
description: Serves an open language model over OpenAI's HTTP API and gRPC
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
