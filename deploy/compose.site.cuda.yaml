# Give it after compose.site.yaml. The host needs the NVIDIA Container Toolkit.
services:
  site:
    image: surlon-site:0.2.0-${SURLON_CUDA:-cuda}
    build:
      args:
        SURLON_TORCH: ${SURLON_CUDA:-cuda}
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
