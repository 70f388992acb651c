import errno

import pytest

from hf_pretrain import InputError
from hf_pretrain.files import cache


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ConnectionResetError(errno.ECONNRESET, "Connection reset"), "^The data: cannot be read: Connection reset"),
        (PermissionError(errno.EACCES, "Permission denied", "a.txt"), r"^a\.txt: cannot be read: Permission denied"),
        (OSError(errno.ENOSPC, "No space left"), "cannot write the token cache: No space left"),
    ],
)
def test_only_a_failed_write_is_blamed_on_the_cache(error, message):
    def build(entry):
        raise error

    with pytest.raises(InputError, match=message):
        cache.cached("key", build)
    assert not cache.has("key")
