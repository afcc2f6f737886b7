# Gives each replica an NVIDIA GPU: docker compose --file compose.yaml --file compose.nvidia.yaml up
services:
  replica-a:
    gpus: [{ driver: nvidia, device_ids: ["0"] }]
  replica-b:
    gpus: [{ driver: nvidia, device_ids: ["1"] }]
