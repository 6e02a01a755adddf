# Serves from an NVIDIA GPU: docker compose -f compose.yaml -f compose.gpu.yaml up --build --wait
services:
  nibble:
    image: nibble:cuda
    build:
      dockerfile: deploy/Dockerfile.cuda
    environment:
      NIBBLE_DEVICE: cuda  # Fail, rather than fall back to the CPU.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  load:
    image: nibble:cuda
    command: ["--concurrency=1,16,64,256", --input-len=512, --output-len=128]
