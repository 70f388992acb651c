"""What `torch.cuda` answers: the device's properties, generator, streams, memory figures and sync debug mode."""

import time
import warnings
from types import SimpleNamespace

import torch

# Capability and size are an H100's, so that code takes the branches that it takes there. The class is the
# real one's placeholder, which Dynamo knows as a constant.
PROPERTIES = object.__new__(torch.cuda._CudaDeviceProperties)
vars(PROPERTIES).update(
    name="Simulated H100",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=4,  # Some kernels start a program on each, and the interpreter runs them one by one.
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    warp_size=32,
    L2_cache_size=50 * 2**20,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    gcnArchName="Simulated H100",
)
SYNC_MESSAGE = "called a synchronizing CUDA operation"

_sync_debug = SimpleNamespace(mode=0)


def report_sync():
    """Do what a card does where the host waits for it, under `torch.cuda.set_sync_debug_mode`."""
    if _sync_debug.mode == 1:
        warnings.warn(SYNC_MESSAGE, stacklevel=2)
    elif _sync_debug.mode == 2:
        raise RuntimeError(SYNC_MESSAGE)


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, device="cuda")


class Event:
    def __init__(self, *args, **kwargs):
        self.recorded_at = None

    def record(self, stream=None):
        self.recorded_at = time.perf_counter()

    def elapsed_time(self, end):
        return (end.recorded_at - self.recorded_at) * 1000

    def query(self):
        return True

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass


def _memory_stats(device=None):
    allocated, peak = torch.ops.simulated_cuda.memory_usage(False)
    figures = {"all": {"current": allocated, "peak": peak}}
    return {"allocated_bytes": figures, "reserved_bytes": figures}


def _reset_peak_memory(device=None):
    torch.ops.simulated_cuda.memory_usage(True)


def _free_and_total_memory(device=None):
    return PROPERTIES.total_memory - torch.cuda.memory_allocated(), PROPERTIES.total_memory


def _nothing(*args, **kwargs):
    pass


def _storage_on_device(storage):
    """A copy of `storage` on the device. A CPU build's storage constructor refuses CUDA, so this goes by a tensor."""
    contents = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return contents.to("cuda", copy=True).untyped_storage()


def _install_storages():
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: _storage_on_device(self) if self.is_cuda else clone(self)
    torch.serialization.register_package(
        0,
        tagger=_nothing,
        deserializer=lambda storage, location: _storage_on_device(storage) if location.startswith("cuda") else None,
    )


def install():
    # The bindings that a CUDA build has, beneath the functions of `torch.cuda`.
    vars(torch._C).update(
        _cuda_getDeviceCount=lambda: 1,
        _cuda_getDevice=lambda: 0,
        _cuda_setDevice=_nothing,
        _cuda_synchronize=_nothing,
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_emptyCache=_nothing,
        _cuda_clearCublasWorkspaces=_nothing,
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=_reset_peak_memory,
        _cuda_get_sync_debug_mode=lambda: _sync_debug.mode,
        _cuda_set_sync_debug_mode=lambda mode: setattr(_sync_debug, "mode", mode),
        _is_flash_attention_available=lambda: True,
    )
    vars(torch.cuda).update(
        _initialized=True,
        _exchange_device=lambda index: 0,
        _maybe_exchange_device=lambda index: 0,
        _get_device_properties=lambda index: PROPERTIES,
        device_count=lambda: 1,
        mem_get_info=_free_and_total_memory,
        is_current_stream_capturing=lambda: False,
        Event=Event,
        Stream=Stream,
        current_stream=lambda device=None: Stream(),
        default_stream=lambda device=None: Stream(),
        set_stream=_nothing,
    )
    torch.cuda.default_generators = (torch.Generator("cuda"),)
    torch.accelerator.empty_cache = _nothing
    torch.version.cuda = "13.0"
    _install_storages()
