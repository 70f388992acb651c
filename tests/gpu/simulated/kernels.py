"""The device's kernels: the CPU's own, run on host views of the device's memory."""

import contextlib
import functools

import torch

from tests.gpu.simulated import rules
from tests.gpu.simulated.runtime import report_sync

aten = torch.ops.aten
host_view = torch.ops.simulated_cuda.host_view.default
device_view = torch.ops.simulated_cuda.device_view.default

_LIBRARY = torch.library.Library("aten", "IMPL")
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These touch no values, so the CPU's kernel can take the device's tensors as they are.
_VIEWS = {"_reshape_alias", "as_strided", "is_set_to", "set_", "unfold", "view", "view_as_complex", "view_as_real"}
# These have one kernel for all devices, which would look for CUDA's machine code.
_NEED_MACHINE_CODE = {"convolution", "convolution_backward", "copy_"}


def register(op, function):
    """Make `function`, which takes and returns CPU tensors, the device's kernel for `op`."""
    # Under a dispatch mode, torch calls an operator's latest Python kernel in the way that this one was registered.
    # That may be a wrapper of the observer's, which takes the key set.
    _LIBRARY.impl(op, functools.partial(_launch, op, function), "CUDA", with_keyset=True)


@torch._disable_dynamo  # Dynamo would otherwise trace a kernel that runs between two compiled graphs.
def _launch(op, function, _keys, /, *args, **kwargs):
    name = op.overloadpacket.__name__
    rules.check_devices(name, args, kwargs)
    for _ in range(rules.count_syncs(name, args, kwargs)):
        report_sync()

    is_random = torch.Tag.nondeterministic_seeded in op.tags
    randomness = _drawing_from(kwargs.pop("generator", None)) if is_random else contextlib.nullcontext()
    views = {}
    host_args = _to_host(args, views)
    host_kwargs = {key: _to_host(value, views) for key, value in kwargs.items()}
    if is_random and op._overloadname.startswith("generator"):
        host_kwargs["generator"] = None  # These overloads have no default for it.
    with randomness, torch._C._DisableAutocast():
        result = function(*host_args, **host_kwargs)

    for view, tensor in views.values():
        if view.shape != tensor.shape or view.stride() != tensor.stride():
            torch.ops.simulated_cuda.follow_resize(tensor, view)
    return _to_device(result, views)


def _to_host(value, views):
    """`value` as the CPU's kernel takes it. `views` gains each view and its original, under the view's id."""
    if isinstance(value, torch.Tensor):
        view = host_view(value) if value.is_cuda else value
        views[id(view)] = view, value
        return view
    if isinstance(value, list | tuple):
        return [_to_host(item, views) for item in value]
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _to_device(value, views):
    if isinstance(value, torch.Tensor):
        return views[id(value)][1] if id(value) in views else device_view(value)
    if isinstance(value, list | tuple):
        return type(value)(_to_device(item, views) for item in value)
    return value


@contextlib.contextmanager
def _drawing_from(generator):
    """Lend a device generator's state to the CPU's kernels, and leave the CPU's own sequence untouched."""
    generator = generator or torch.cuda.default_generators[0]
    cpu_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)


def _cpu_kernel(op, /, *args, **kwargs):
    # A Python number that was passed as a tensor arrives as a number again, which needs another overload.
    if op._overloadname == "Tensor" and any(isinstance(arg, int | float) for arg in args[:2]):
        return op.overloadpacket(*args, **kwargs)
    return op(*args, **kwargs)


def _softmax(op, logits, dim, half_to_float):
    return op(logits.float() if half_to_float else logits, dim, False)


def _softmax_backward(op, grad, output, dim, input_dtype):
    return op(grad, output, dim, grad.dtype).to(input_dtype)


def _histogram(op, values, *args):
    return op(values.double(), *args).to(values.dtype)  # The CPU's takes no integers.


def _matmul_with_out_dtype(op, /, *args, **kwargs):
    *operands, out_dtype = args
    *addend, left, right = operands
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if out_dtype != left.dtype and (out_dtype != torch.float32 or left.element_size() != 2):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if addend and addend[0].dtype not in (out_dtype, left.dtype):
        raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
    if "out" in kwargs and kwargs["out"].dtype != out_dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    return op.overloadpacket(*(operand.to(out_dtype) for operand in operands), **kwargs)


def _cuda_only_kernels():
    """What CUDA's kernels can do and the CPU's cannot."""
    kernels = dict.fromkeys((aten._softmax.default, aten._log_softmax.default), _softmax)
    for packet in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        kernels[packet.default] = _softmax_backward
    for packet in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm):
        kernels[packet.dtype] = kernels[packet.dtype_out] = _matmul_with_out_dtype
    return kernels | {aten.histc.default: _histogram}


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    cuda_only = _cuda_only_kernels()
    for qualified in torch._C._dispatch_get_all_op_names():
        if not qualified.startswith("aten::") or has_kernel(qualified, "CUDA"):
            continue
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, name), overload or "default")
        # The generic `_foreach_` operators would work, but slowly.
        replaces_generic = (name in _NEED_MACHINE_CODE and not overload) or (
            name.startswith("_foreach_") and "out" not in overload
        )
        if name in _VIEWS and has_kernel(qualified, "CPU"):
            _LIBRARY.impl(op, functools.partial(op.redispatch, _CPU_KEY), "CUDA")
        elif op in cuda_only or replaces_generic or has_kernel(qualified, "CPU"):
            register(op, functools.partial(cuda_only.get(op, _cpu_kernel), op))
