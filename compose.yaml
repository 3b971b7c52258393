# One service on one GPU, with keys. docs/deployment.md says how to prepare the bank and the keys.
services:
  persist:
    build:
      context: .
      args:
        CUDA: ${CUDA-cu12}
    command: [serve]
    # Secret files keep their owner and mode, so the service runs as whoever made them.
    user: ${RUN_AS:?set RUN_AS to the UID:GID that owns the keys, as in RUN_AS=$$(id -u):$$(id -g)}
    environment:
      PERSIST_TRANSFORMS: /data/bank.npy
      PERSIST_BACKEND: gpu # a container that has lost its GPU fails, and does not go on with the CPU
      PERSIST_ADDRESS: tcp://0.0.0.0:5555
      PERSIST_KEY: /run/secrets/service.key_secret
      PERSIST_ALLOW: /data/clients
      PERSIST_METRICS: 0.0.0.0:9464
      PERSIST_DRAIN: "20"
    stop_grace_period: 30s # longer than the drain, or its end would be a kill
    restart: unless-stopped
    ports:
      - ${LISTEN_ON:-127.0.0.1}:5555:5555
      - 127.0.0.1:9464:9464 # metrics have no keys
    secrets: [service.key_secret]
    volumes:
      - { type: bind, source: ./deploy/bank.npy, target: /data/bank.npy, read_only: true, bind: { create_host_path: false } }
      - { type: bind, source: ./deploy/clients, target: /data/clients, read_only: true, bind: { create_host_path: false } }
      - cache:/var/cache/persist
    cpuset: ${CPUSET:-0-3}
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu] }
    healthcheck:
      test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1:9464'); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"]
      interval: 10s
      timeout: 5s
      start_period: 120s # the first start compiles
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

secrets:
  service.key_secret:
    file: ./deploy/service.key_secret

volumes:
  cache:
