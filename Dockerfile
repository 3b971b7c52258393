FROM python:3.14-slim-trixie AS build

# cu12 runs on drivers from 525 on. cu13 needs 580. Empty leaves the CUDA libraries out.
ARG CUDA=cu12

WORKDIR /source
COPY . .
RUN python -m venv /opt/persist \
    && /opt/persist/bin/pip install --no-cache-dir --only-binary :all: ".[metrics${CUDA:+,$CUDA}]"


FROM python:3.14-slim-trixie

COPY --from=build /opt/persist /opt/persist
RUN useradd --uid 10001 --create-home persist \
    && install -d -o persist -g persist -m 700 /run/persist \
    && install -d -o persist -g persist /data \
    && install -d -m 1777 /var/cache/persist

# The CUDA libraries come from wheels; the NVIDIA container runtime adds the driver. Without it, the CPU serves.
# Any --user can write the compile cache. Mount a volume there to keep it.
ENV PATH=/opt/persist/bin:$PATH \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    XDG_CACHE_HOME=/var/cache/persist \
    NUMBA_CACHE_DIR=/var/cache/persist/numba \
    PERSIST_ADDRESS=ipc:///run/persist/service

USER 10001:10001
WORKDIR /data

HEALTHCHECK --interval=30s --timeout=10s --start-period=120s CMD ["persist", "status", "--json"]
ENTRYPOINT ["persist"]
CMD ["serve", "--transforms", "/data/bank.npy"]
