"""Projects into the caller's CUDA array: small batches through the ring, and large ones with a launch.

Importing this module loads the CUDA bindings.
"""

from typing import Any, cast

from numba import types

from persist.array_types import Array
from persist.compute.backends.cuda_base import CudaBackend
from persist.compute.bulk_projector import BulkProjector
from persist.compute.conversion import CompiledConverter
from persist.compute.cuda_arrays import CudaArray, is_cuda_array
from persist.compute.cuda_particles import (
    CudaParticles,
    download_particles,
    get_foreign_memory,
    import_cuda_particles,
)
from persist.compute.layout import SUBMITTED_COUNT
from persist.compute.projector import Projector
from persist.data.particles import ParticleConverter
from persist.engine import fast_path
from persist.engine.outputs import compute_result_shape, validate_cuda_output
from persist.engine.pipeline import copy_if_aliased
from persist.errors import InputError
from persist.jit import dlpack_abi
from persist.jit.compiler import compile_entry_point
from persist.limits import BUFFER_SLOTS

FIRST_CHUNK_ROWS = 8192  # the GPU is idle while these are converted
CHUNK_GROWTH = 4
_REQUIRES_GRAD = "requires_grad"


class DeviceOutput:
    """The ring must be drained before each call. `state` is the engine's, from `fast_path`."""

    def __init__(
        self,
        projector: Projector,
        particle_converter: ParticleConverter,
        converter: CompiledConverter,
        state: memoryview,
        max_sms: int | None,
    ) -> None:
        self._particle_converter = particle_converter
        self._uses_whole_gpu = max_sms is None
        self._projector = projector
        self._ring = projector.ring
        self._backend = cast(CudaBackend, projector.backend)
        self._converter = converter
        self._state = state
        self._memory = get_foreign_memory()
        self.launch_count = 0
        self._bulk_projector: BulkProjector | None = None
        self._tensor_type: type | None = None  # `state` holds its id
        self._project_to_device = compile_entry_point(fast_path.project_to_device, *[types.int64] * 5)
        self._convert_to_slots = compile_entry_point(fast_path.convert_to_slots, *[types.int64] * 3)
        state[fast_path.DEVICE_OUTPUT_ADDRESS] = self._backend.output_address
        state[fast_path.DRIVER_CALL_TABLE] = self._memory.call_table_address
        state[fast_path.READY_FUNCTION] = self._memory.ready_function_address

    def project(self, particles: Any, out: object, engine_id: int) -> None:
        if is_cuda_array(particles):
            source = import_cuda_particles(particles, self._projector.dtype)
            target = self._validate_output(out, source.particle_count, source.is_single)
            self._require_no_overlap(source, target)
            if source.particle_count and self._uses_whole_gpu and not self._particle_converter.subtracts_t0:
                self._project_on_device(source, target)
                return
            batch = download_particles(source, self._projector.dtype)
        else:
            batch, is_single = copy_if_aliased(particles, self._ring.output)
            target = self._validate_output(out, len(batch), is_single)
        if not len(batch):
            return
        if not self._state[fast_path.DESCRIPTOR]:
            self._project_without_fast_path(batch, target)
        elif self._uses_whole_gpu and len(batch) > self._state[fast_path.MAX_DEVICE_ROWS]:
            self._project_with_launches(batch, target)
        else:
            self._project_through_ring(batch, target, engine_id)

    def close(self) -> None:
        if self._bulk_projector is not None:
            self._bulk_projector.close()

    def _project_through_ring(self, batch: Array, target: CudaArray, engine_id: int) -> None:
        """Use only the backend's own kernel. Later calls with this type of array may take the fast path."""
        self._backend.register_device_memory(self._acquire(target))
        self._state[fast_path.MAX_BUFFER_ID] = self._backend.max_buffer_id
        if type(target.owner) is not self._tensor_type:
            self._cache_tensor_type(target.owner)
        ring = self._ring
        for start in range(0, len(batch), ring.buffer_rows):
            self._projector.require_open()
            chunk = batch[start : start + ring.buffer_rows]
            address = target.address + start * ring.bank.row_bytes
            self._converter.call(self._project_to_device, chunk, engine_id, address, id(target.owner))

    def _project_with_launches(self, batch: Array, target: CudaArray) -> None:
        """Convert each chunk while earlier ones are projected. The kernel reads the ring's slots across the bus."""
        self._acquire(target)
        slots = self._ring.slots
        chunk_rows = FIRST_CHUNK_ROWS
        start = 0
        slot = 0
        try:
            while start < len(batch):
                chunk = batch[start : start + chunk_rows]
                if slot + len(chunk) > len(slots):
                    self._wait_for_launches()
                    slot = 0
                self._projector.require_open()
                self._converter.call(self._convert_to_slots, chunk, slot)
                source_address = self._backend.slots_address + slot * slots.strides[0]
                self._launch(source_address, len(chunk), target.address + start * self._ring.bank.row_bytes)
                start += len(chunk)
                slot += len(chunk)
                chunk_rows = min(CHUNK_GROWTH * chunk_rows, BUFFER_SLOTS)
        finally:  # after an error too, the caller may free `target` as soon as this returns
            self._wait_for_launches()

    def _project_on_device(self, particles: CudaParticles, target: CudaArray) -> None:
        self._acquire(target)
        try:
            self._launch(particles.address, particles.particle_count, target.address)
        finally:
            self._wait_for_launches()

    def _project_without_fast_path(self, batch: Array, target: CudaArray) -> None:
        self._acquire(target)
        ring = self._ring
        particles = self._particle_converter.convert_batch(batch)
        for start in range(0, len(particles), ring.buffer_rows):
            rows = self._projector.project(particles[start : start + ring.buffer_rows])
            self._memory.gpu.upload(target.address + start * ring.bank.row_bytes, rows)

    def _validate_output(self, out: object, particle_count: int, is_single: bool) -> CudaArray:
        shape = compute_result_shape(particle_count, self._ring.bank.matrix_count, is_single)
        return validate_cuda_output(out, shape, self._projector.dtype)

    def _require_no_overlap(self, particles: CudaParticles, target: CudaArray) -> None:
        particles_end = particles.address + particles.particle_count * self._ring.slots.strides[0]
        target_end = target.address + particles.particle_count * self._ring.bank.row_bytes
        if particles.address < target_end and target.address < particles_end:
            raise InputError("out overlaps particles")

    def _acquire(self, target: CudaArray) -> int:
        return self._memory.acquire(target.address, target.stream, "out")

    def _cache_tensor_type(self, tensor: object) -> None:
        if api := dlpack_abi.find_exchange_api(tensor):
            state = self._state
            state[fast_path.TENSOR_TYPE] = 0  # in case Ctrl-C interrupts the lines below
            state[fast_path.DESCRIBE_FUNCTION] = api.describe_address
            state[fast_path.STREAM_FUNCTION] = api.stream_address
            state[fast_path.GRADIENT_ATTRIBUTE] = id(_REQUIRES_GRAD) if hasattr(tensor, _REQUIRES_GRAD) else 0
            self._tensor_type = type(tensor)
            state[fast_path.TENSOR_TYPE] = id(self._tensor_type)

    def _launch(self, source_address: int, count: int, target_address: int) -> None:
        if self._bulk_projector is None:
            self._bulk_projector = BulkProjector(self._memory.gpu, self._projector.dtype)
        self._projector.require_open()
        ring = self._ring
        bank_address = self._backend.get_bank_address(ring.bank)
        self._bulk_projector.enqueue(
            source_address, count, bank_address, ring.bank.element_count, target_address
        )
        self.launch_count += 1
        ring.write_word(SUBMITTED_COUNT, ring.read_word(SUBMITTED_COUNT) + count)

    def _wait_for_launches(self) -> None:
        self._memory.wait_for_stream(self._memory.stream)
