"""The suites, in the order in which they run. To add one, write a module with `run(recorder, config)` and list it."""

from functools import partial

from bench.harness.runner import Suite

# The default suites share one summary, which is the tables of docs/performance.md.
DefaultSuite = partial(Suite, summarizer="bench.suites.summary:summarize", is_default=True)
GpuSuite = partial(DefaultSuite, needs_gpu=True)
ReductionSuite = partial(Suite, summarizer="bench.suites.reductions:summarize", timeout_seconds=300)
ServiceReductionSuite = partial(ReductionSuite, summarizer="bench.suites.reduction_service:summarize")

SUITES = {
    "engine": DefaultSuite("bench.suites.engine:run", "every backend in process", timeout_seconds=180),
    "floor": GpuSuite("bench.baselines.floor:run", "a bare ping-pong kernel, and the copy engine"),
    "cpp": DefaultSuite("bench.baselines.cpp:run", "the rows that --cpp prints", required_option="cpp"),
    "numba": GpuSuite("bench.baselines.numba_launch:run", "a numba launch and a synchronization"),
    "graph": GpuSuite("bench.baselines.cuda_graph:run", "CUDA graph replay through cuda-bindings"),
    "pytorch": GpuSuite("bench.baselines.pytorch:run", "PyTorch with pinned memory: eager, and as a graph"),
    "cupy": GpuSuite("bench.baselines.cupy_dot:run", "CuPy with pinned memory"),
    "numpy": DefaultSuite("bench.baselines.numpy_matmul:run", "matmul into a preallocated result"),
    "sockets": DefaultSuite("bench.baselines.sockets:run", "bare pyzmq: relay, round trip, bulk"),
    "zmq": DefaultSuite("bench.suites.service:run_zmq", "the service over ZeroMQ"),
    "shm": DefaultSuite("bench.suites.service:run_shm", "the service over shared memory"),
    "metrics": DefaultSuite("bench.suites.metrics:run", "the service with metrics off, on, and scraped"),
    "startup": DefaultSuite("bench.suites.startup:run", "help, imports, project and serve in new processes"),
    "footprint": DefaultSuite("bench.suites.footprint:run", "the service's idle CPU time and peak memory"),
    "neighbour": GpuSuite("bench.suites.neighbour:run", "the speed of another process on the same GPU"),
    "hold": DefaultSuite(
        "bench.suites.hold:run",
        "the highest rate sustained for --hold seconds",
        required_option="hold_seconds",
    ),
    "reduce-gpu": ReductionSuite("bench.suites.reductions:run_gpu", "reductions on the GPU", needs_gpu=True),
    "reduce-pytorch": ReductionSuite(
        "bench.baselines.reductions_pytorch:run", "the same in PyTorch", needs_gpu=True
    ),
    "reduce-cpu": ReductionSuite(
        "bench.suites.reductions:run_cpu", "reductions on one and two cores, beside numba and NumPy"
    ),
    "reduce-service": ServiceReductionSuite(
        "bench.suites.reduction_service:run", "reductions through the service"
    ),
    "reduce-hold": ServiceReductionSuite(
        "bench.suites.reduction_service:run_hold",
        "Nearest over ZeroMQ for --hold seconds",
        required_option="hold_seconds",
    ),
    "reduce-shards": ServiceReductionSuite(
        "bench.suites.reduction_service:run_shards", "Nearest on two CPU shards against one, a core each"
    ),
    "sweep": Suite(
        "bench.suites.sweep:run", "untuned sizes, beside NumPy", summarizer="bench.suites.sweep:summarize"
    ),
    "files": Suite(
        "bench.suites.files:run",
        "each particle format's read rate and memory",
        summarizer="bench.suites.files:summarize",
        timeout_seconds=900,
    ),
    "auto": Suite(
        "bench.suites.auto:run",
        "Engine(bank) with its defaults, beside each backend",
        summarizer="bench.suites.auto:summarize",
        needs_gpu=True,
    ),
    "device": Suite(
        "bench.suites.device_output:run",
        "project(out=...) into a CUDA tensor, beside torch.mm",
        summarizer="bench.suites.device_output:summarize",
        needs_gpu=True,
    ),
    "compare": Suite(
        "bench.suites.compare:run",
        "this tree paired with the commit in --baseline",
        summarizer="bench.suites.compare:summarize",
        required_option="baseline",
        timeout_seconds=240,
    ),
    "cluster": Suite(
        "bench.suites.cluster:run",
        "the cost of Ray and of sharding",
        summarizer="bench.suites.cluster:summarize",
        timeout_seconds=300,
    ),
    "motion": Suite(
        "bench.suites.motion:run",
        "scoring of real recordings, beside its baselines",
        summarizer="bench.suites.motion:summarize",
        required_option="recordings",
        timeout_seconds=540,
    ),
    "estimation": Suite(
        "bench.suites.estimation:run",
        "the speed and the error of motion estimates, beside PyTorch and eventcv",
        summarizer="bench.suites.estimation:summarize",
        required_option="recordings",
        timeout_seconds=540,
    ),
    "live": Suite(
        "bench.suites.live:run", "a recording scored through a service", required_option="recordings"
    ),
}
