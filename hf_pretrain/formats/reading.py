"""What the readers of saved models and tokenizers share."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from hf_pretrain.errors import InputError


def is_hub_name(name: str) -> bool:
    """A mistyped path should fail at once, not after a trip to the Hub."""
    owner, slash, _ = name.partition("/")
    looks_local = name.startswith(("/", ".", "~")) or name.endswith(".pth") or (slash and Path(owner).is_dir())
    return name.count("/") <= 1 and not looks_local


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Replace transformers' tracebacks and its table of loading faults with one `InputError`."""
    report = logging.getLogger("transformers.modeling_utils")

    def not_the_table(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    report.addFilter(not_the_table)
    try:
        yield
    except (MemoryError, InputError):
        raise
    except Exception as error:  # json, safetensors, tokenizers and the Hub client share no narrower base class.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{failure}: it needs code of its own, which is never run here. Convert it to a model type that "
                "transformers knows."
            ) from error
        cause = " ".join(str(error).split("\n\n")[0].split()).rstrip(".") or type(error).__name__
        raise InputError(f"{failure} ({cause}). Check the name, or save or download the model again.") from error
    finally:
        report.removeFilter(not_the_table)


# One wording for weights that do not fit their model, whatever file they came from.


def require_fit(
    source: Path | str,
    *,
    missing: Collection[str],
    unexpected: Collection[str],
    misshapen: Collection[tuple[str, Sequence[int], Sequence[int]]],
    cure: str,
) -> None:
    """`misshapen` holds each tensor's name, the shape found and the shape needed."""
    faults = []
    if missing:
        faults.append(f"lacks {name_some(missing)}")
    if unexpected:
        faults.append(f"has the unexpected {name_some(unexpected)}")
    if misshapen:
        name, found, needed = min(misshapen)
        faults.append(f"has {name} with shape {tuple(found)}, not {tuple(needed)}")
    if faults:
        raise InputError(f"{source}: {', and '.join(faults)}. {cure}")


def name_some(keys: Collection[str]) -> str:
    return f"key {min(keys)}" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
