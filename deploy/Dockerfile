# Build from the project's root:
#   docker build -f deploy/Dockerfile --target coordinator -t surlon-coordinator .
#   docker build -f deploy/Dockerfile --target site -t surlon-site .
#   docker build -f deploy/Dockerfile --target site --build-arg UV_TORCH_BACKEND=cu130 -t surlon-site:cuda .

FROM python:3.11-slim-bookworm AS build
# PyTorch's CUDA builds carry their own CUDA libraries, so one base image serves both.
ARG UV_TORCH_BACKEND=cpu
WORKDIR /source
COPY . .
RUN python -m venv /tmp/uv && /tmp/uv/bin/pip install --no-cache-dir uv
RUN python -m venv --without-pip /opt/surlon \
    && /tmp/uv/bin/uv pip install --no-cache --compile-bytecode --python /opt/surlon/bin/python ".[encoder]"

FROM python:3.11-slim-bookworm AS base
RUN useradd --uid 10001 --create-home --home-dir /var/lib/surlon surlon
COPY --from=build /opt/surlon /opt/surlon
ENV PATH=/opt/surlon/bin:$PATH
WORKDIR /var/lib/surlon
VOLUME /var/lib/surlon
ENTRYPOINT ["surlon"]

FROM base AS coordinator
RUN apt-get update && apt-get install --yes --no-install-recommends nginx-light && rm -rf /var/lib/apt/lists/*
USER 10001
EXPOSE 8443
HEALTHCHECK --start-period=60s CMD ["surlon", "server", "health", "coordinator"]
CMD ["server", "start", "coordinator"]

# Plays every operator's part once, for compose.trial.yaml. New volumes take their owner from these folders.
FROM base AS trial
RUN install -d -o 10001 /trial/coordinator /trial/a /trial/b /trial/c /trial/data-a /trial/data-b /trial/data-c
COPY deploy/trial/set_up.py /opt/set_up.py
USER 10001
ENTRYPOINT ["python", "/opt/set_up.py"]

FROM base AS site
USER 10001
HEALTHCHECK --start-period=60s CMD ["surlon", "site", "health", "site"]
CMD ["site", "start", "site"]
