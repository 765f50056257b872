# Two images: `service` for the three services, and `worker`, with torch, for workers and the inference server.
FROM python:3.11-slim AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore \
    EVOMESH_HOME=/data EVOMESH_HOST=0.0.0.0 HF_HOME=/cache
RUN useradd --uid 1000 --create-home evomesh && install -d -o evomesh -g evomesh /data /cache
WORKDIR /app
# Dependencies first, so that a change to the code installs none of them again.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = project['optional-dependencies']; \
print(*project['dependencies'], *extras['server'], *extras['cluster'], sep='\n', file=open('base.txt', 'w')); \
print(*extras['train'], sep='\n', file=open('train.txt', 'w'))" \
    && sed -i '/^evomesh\[/d' base.txt train.txt \
    && python -m pip install --constraint constraints.txt --requirement base.txt

FROM base AS wheel
COPY README.md ./
COPY src src
COPY services services
RUN python -m pip wheel --no-deps --wheel-dir /wheel .

FROM base AS worker
RUN python -m pip install --constraint constraints.txt --requirement train.txt
# A worker builds its CPU kernels for the machine that it finds itself on.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /wheel /wheel
RUN python -m pip install --no-deps /wheel/*.whl
USER evomesh
CMD ["evomesh", "serve", "worker"]

FROM base AS service
COPY --from=wheel /wheel /wheel
# The trackers, such as mlflow,wandb.
ARG EXTRAS=""
RUN python -m pip install --constraint constraints.txt "$(ls /wheel/*.whl)${EXTRAS:+[$EXTRAS]}"
USER evomesh
CMD ["evomesh", "serve", "coordinator"]
