# Give it after compose.site.yaml. The host needs the NVIDIA Container Toolkit.
services:
  site:
    build:
      args:
        UV_TORCH_BACKEND: ${SURLON_CUDA:-cu130}
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
