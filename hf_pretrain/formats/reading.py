"""What the readers of saved models and tokenizers share."""

import contextlib
import logging
from collections.abc import Iterator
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
