"""CUDA's rules for an operator's arguments: which devices it accepts, and when it makes the host wait."""

import torch

# Their results, or the shapes of their results, must reach the host.
_READ_BACK = {
    "_local_scalar_dense",
    "_unique",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
_INDEXING = {"index", "_index_put_impl_"}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def check_devices(name, args, kwargs):
    """Only a copy, an index or a scalar that is read may be on the CPU."""
    if name in ("copy_", "_foreach_copy_"):
        return
    operands = (args[0], *args[2:]) if name in _INDEXING else args
    read = tensors_in([operands, list(kwargs.values())])
    written = tensors_in([args[0] if name.endswith("_") else None, kwargs.get("out")])
    if any(tensor.is_cpu and tensor.dim() for tensor in read) or any(tensor.is_cpu for tensor in written):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {name}")
    if (generator := kwargs.get("generator")) is not None and generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' in {name}")


def count_syncs(name, args, kwargs):
    """How often a card's kernel would make the host wait."""
    if name == "copy_":
        destination, source, *non_blocking = args
        crosses = isinstance(source, torch.Tensor) and source.is_cuda != destination.is_cuda
        return int(crosses and destination.numel() > 0 and not any(non_blocking))
    if name in _INDEXING:
        indices = tensors_in(args[1])
        masks = sum(index.dtype == torch.bool for index in indices if index.is_cuda)
        if name == "_index_put_impl_" and len(indices) == masks == 1 and _is_host_scalar(args[2]):
            return 0  # `tensor[mask] = number` becomes masked_fill_.
        return masks + sum(index.is_cpu for index in indices)
    if name == "repeat_interleave":
        return int(kwargs.get("output_size") is None)
    return int(name in _READ_BACK)


def _is_host_scalar(value):
    return not isinstance(value, torch.Tensor) or (value.is_cpu and value.numel() == 1)
