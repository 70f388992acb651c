"""A model repository on the Hub, which takes a folder as one commit."""

import contextlib
import email.utils
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    get_token,
    is_offline_mode,
    set_client_factory,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import _http, parse_ratelimit_headers, validate_repo_id

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.run_files import CARD_NAME, Role, published_names
from hf_pretrain.hub.card import is_replaceable, is_unedited

_REFUSALS = (401, 402, 403)
_TOKEN_CURE = "Run `hf auth login`, or set HF_TOKEN, with a token that may write"
_TEXT_SUFFIXES = (".md", ".json", ".py", ".jinja")
_SECONDS_OF_SILENCE = {"connecting": 15, "pushing": 90}  # The Hub may take a minute over a large commit.
_LONGEST_WAIT = 600
# A push with any file of the model deletes the earlier model's other files. The same goes for the tokenizer.
_REPLACED_TOGETHER: list[list[Role]] = [["weights", "model"], ["tokenizer"]]


def cure_for(error: BaseException) -> str:
    """A sentence to append to the report of a failure, if the Hub refused the request."""
    return f" {_TOKEN_CURE} there, and check the storage quota." if status_of(error) in _REFUSALS else ""


@contextlib.contextmanager
def expecting_answers(task: str) -> Iterator[None]:
    with time_limit(_SECONDS_OF_SILENCE[task]):
        yield


@dataclass
class Repository:
    """`name` gains its owner, if it had none, on `connect`."""

    name: str
    token: str | None = field(default=None, repr=False)
    private: bool | None = None
    revision: str | None = None
    ready_at: float = field(default=0.0, repr=False, compare=False)
    """When the Hub takes requests again, by `time.monotonic`."""

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.name)
        except HFValidationError:
            raise InputError(
                f"{self.name!r} cannot name a repository. Give NAME or OWNER/NAME, in letters, digits and any of -_."
            ) from None
        if is_offline_mode():
            raise InputError(f"Cannot push to {self.name} while HF_HUB_OFFLINE is set. Unset it, or push later.")
        self.token = self.token or get_token()
        if not self.token:
            raise InputError(f"Pushing to {self.name} needs a token. {_TOKEN_CURE}.")
        if not (self.token.isascii() and self.token.isprintable() and " " not in self.token):
            raise InputError(f"The Hub token holds a space or a stray character. {_TOKEN_CURE}.")
        self._api = HfApi(token=self.token, library_name="hf_pretrain")
        self._connected = False

    @contextlib.contextmanager
    def when_ready(self) -> Iterator[None]:
        """First wait for as long as the Hub has asked, and afterwards remember what it asks for with a failure."""
        if (seconds := self.seconds_to_wait) > _LONGEST_WAIT:
            raise InputError(f"the Hub asks for no more requests in the next {seconds / 60:.0f} minutes")
        if seconds:
            time.sleep(seconds)
        try:
            yield
        except Exception as error:
            self.ready_at = time.monotonic() + requested_wait(error)
            raise

    @property
    def seconds_to_wait(self) -> float:
        return max(self.ready_at - time.monotonic(), 0)

    @expecting_answers("connecting")
    def connect(self) -> None:
        """Make the repository and the branch. A refusal is an `InputError`; any other error may pass with time."""
        if self._connected:
            return
        try:
            self._create()
            if self.revision not in (None, "main") and not self._api.revision_exists(self.name, self.revision):
                self._api.create_branch(self.name, branch=self.revision, exist_ok=True)
        except HfHubHTTPError as error:
            if may_pass(error):
                raise
            refused = error.response.status_code in _REFUSALS
            cure = f"{_TOKEN_CURE} there." if refused else "Check the name, the owner and the revision."
            raise InputError(f"The Hub refuses a push to {self.name} ({self.describe(error)}). {cure}") from None
        self._connected = True

    def _create(self) -> None:
        try:
            self.name = self._api.create_repo(self.name, private=self.private).repo_id
            return
        except HfHubHTTPError as error:
            if (status := error.response.status_code) not in (409, *_REFUSALS):
                raise
        # A token for one repository may not create any. But `exist_ok` is content with a repository that it can read.
        self.name = self._api.create_repo(self.name, private=self.private, exist_ok=True).repo_id
        if status in _REFUSALS:
            self._api.auth_check(self.name, write=True)
        if self.private and self._api.model_info(self.name).private is False:
            raise InputError(f"{self.name} exists and is public. Make it private on the Hub, or choose another name.")

    def upload(self, folder: Path, message: str) -> CommitInfo:
        """Commit everything in `folder`, and delete what a loader could mix with it, such as earlier shards."""
        self.connect()
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        for name, path in files.items():
            if path.suffix in _TEXT_SUFFIXES and self._holds_token(path):
                raise InputError(f"{name} holds your Hub token. Take it out")
        there = self._files()
        if is_unedited(files[CARD_NAME].read_bytes()) and not is_replaceable(self.card()):
            notify_once(f"The {CARD_NAME} of {self.name} was written or edited by hand, and stays as it is.")
            del files[CARD_NAME]
        folders = tuple(f"{path.name}/" for path in folder.iterdir() if path.is_dir())
        replaced = {name for name in there if name.startswith(folders)}
        for roles in _REPLACED_TOGETHER:
            if published_names(files, roles):
                replaced.update(published_names(there, roles))
        stale = replaced - files.keys()
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, path) for name, path in files.items()),
            *(CommitOperationDelete(name) for name in sorted(stale)),
        ]
        return self._api.create_commit(self.name, operations, commit_message=message, revision=self.revision)

    def _holds_token(self, path: Path) -> bool:
        """A very short token, as a private mirror may accept, would be found in any text."""
        return len(token := str(self.token).encode()) >= 8 and token in path.read_bytes()

    def _files(self) -> set[str]:
        try:
            return {file.rfilename for file in self._api.model_info(self.name, revision=self.revision).siblings or ()}
        except HfHubHTTPError as error:
            if error.response.status_code != 404:  # A mirror may not know a repository before its first commit.
                raise
            return set()

    def card(self) -> bytes:
        return self._read(self.name, CARD_NAME, self.revision) if CARD_NAME in self._files() else b""

    def config_of(self, other: str) -> dict[str, Any] | None:
        """None if the Hub shows this user no such model."""
        try:
            return json.loads(self._read(other, "config.json"))
        except HfHubHTTPError as error:
            if may_pass(error):
                raise
            return None

    def _read(self, repository: str, name: str, revision: str | None = None) -> bytes:
        with tempfile.TemporaryDirectory() as cache:
            return Path(self._api.hf_hub_download(repository, name, revision=revision, cache_dir=cache)).read_bytes()

    def describe(self, error: BaseException) -> str:
        """One line, without the token."""
        inner = underlying(error)
        if isinstance(inner, HfHubHTTPError):
            cause = f"{inner.response.status_code} {inner.server_message or inner.response.reason_phrase}"
        else:
            cause = str(inner) or type(inner).__name__
        if inner is not error:
            cause = f"{str(error).rstrip('.')}: {cause}"
        return " ".join(cause.replace(str(self.token), "<token>").split()).rstrip(".")


# What pushing needs of the Hub's client beyond its options: a time limit, and a reading of its errors.


_time_limits: list[float] = []  # One for each `time_limit` that is open, in any thread.


def underlying(error: BaseException) -> BaseException:
    """The client wraps whatever fails during a file's upload in a `RuntimeError` that names only the file."""
    while type(error) is RuntimeError and error.__cause__ is not None:
        error = error.__cause__
    return error


def status_of(error: BaseException) -> int | None:
    error = underlying(error)
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def may_pass(error: BaseException) -> bool:
    """Whether the same request could succeed a little later."""
    if (status := status_of(error)) is not None:
        return status >= 500 or status in (408, 429)
    error = underlying(error)
    return not isinstance(error, ValueError) or isinstance(error, json.JSONDecodeError)  # A proxy's error page.


def requested_wait(error: BaseException) -> float:
    """The seconds that the Hub asks for before the next request, in `Retry-After` or its own rate limit header."""
    error = underlying(error)
    if not (isinstance(error, HfHubHTTPError) and may_pass(error)):
        return 0
    retry_after = error.response.headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    if date := email.utils.parsedate_tz(retry_after):
        return max(email.utils.mktime_tz(date) - time.time(), 0)
    rate_limit = parse_ratelimit_headers(error.response.headers)
    return rate_limit.reset_in_seconds if rate_limit and rate_limit.remaining == 0 else 0


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Fail requests that would otherwise wait for ever. This limits silence, not the length of an upload.

    The library replaces its client after a connection error, so the limit goes into the factory. That stays, around
    the user's own factory, and does nothing outside this context.
    """
    factory = _http._GLOBAL_CLIENT_FACTORY  # There is a public setter, but no getter.
    if not isinstance(factory, _LimitedClients):
        set_client_factory(_LimitedClients(factory))
    _time_limits.append(seconds)
    try:
        yield
    finally:
        _time_limits.remove(seconds)


@dataclass
class _LimitedClients:
    factory: Callable[[], Any]

    def __call__(self) -> Any:
        client = self.factory()
        client.event_hooks["request"].append(_apply_time_limit)
        return client


def _apply_time_limit(request: Any) -> None:
    if limit := max(_time_limits, default=None):
        request.extensions["timeout"] = {phase: wait or limit for phase, wait in request.extensions["timeout"].items()}
