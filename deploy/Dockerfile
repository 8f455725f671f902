# See docs/installing.md. Build from the project's root:
#   docker build -f deploy/Dockerfile --target coordinator -t surlon-coordinator .
#   docker build -f deploy/Dockerfile --target site -t surlon-site .
#   docker build -f deploy/Dockerfile --target site --build-arg SURLON_TORCH=cuda -t surlon-site:cuda .

# Any Debian with Python 3.11 or later and its venv module. PyTorch's CUDA builds carry their own CUDA libraries.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM $BASE AS bundle
ARG SURLON_TORCH=cpu
COPY . /source
# The secret is an optional pip.conf, for a mirror. Its password stays out of every layer.
RUN --mount=type=secret,id=pip,target=/etc/pip.conf PIP_NO_CACHE_DIR=1 /source/deploy/wheelhouse /bundle

FROM $BASE AS installed
RUN --mount=type=bind,from=bundle,source=/bundle,target=/bundle /bundle/install /opt/surlon
RUN useradd --uid 10001 surlon --home-dir /var/lib/surlon \
    && install -d -o surlon -g surlon -m 700 /var/lib/surlon /backups
# The caches of scans, fonts and encoders lie under HOME, in the volume. There is no compiler for PyTorch to call.
ENV PATH=/opt/surlon/bin:$PATH HOME=/var/lib/surlon PYTHONUTF8=1 TORCH_DISABLE_NATIVE_JIT=1
WORKDIR /var/lib/surlon
VOLUME /var/lib/surlon
ENTRYPOINT ["surlon"]

FROM installed AS coordinator
RUN apt-get update && apt-get install --yes --no-install-recommends nginx-light && rm -rf /var/lib/apt/lists/*
USER 10001
EXPOSE 8443
HEALTHCHECK --start-period=60s CMD ["surlon", "server", "health", "coordinator"]
CMD ["server", "start", "coordinator"]

# Plays every operator's part once, for compose.trial.yaml. New volumes take their owner from these folders.
FROM installed AS trial
RUN install -d -o 10001 /trial/coordinator /trial/a /trial/b /trial/c /trial/data-a /trial/data-b /trial/data-c
COPY --chmod=644 deploy/trial/set_up.py /opt/set_up.py
USER 10001
ENTRYPOINT ["python", "/opt/set_up.py"]

FROM installed AS site
USER 10001
HEALTHCHECK --start-period=60s CMD ["surlon", "site", "health", "site"]
CMD ["site", "start", "site"]
