# One node, with a worker on each of the machine's GPUs. It needs NVIDIA's Container Toolkit.
#
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build
services:
  node:
    build:
      args:
        BASE_IMAGE: ${CUDA_BASE_IMAGE:-nvidia/cuda:13.0.1-runtime-ubuntu24.04}
        BUILD_IMAGE: ${CUDA_BUILD_IMAGE:-nvidia/cuda:13.0.1-devel-ubuntu24.04}
        CUDA: "ON"
    command: paceline node --pool /nodes --gpus all -- ${TRAINER:-fashion-mnist-gpu}
    # NCCL's needs, not Paceline's.
    shm_size: 1g
    ulimits:
      memlock: -1
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
