"""The only module that talks to the Hub: it creates a model repository, and uploads a folder to it as one commit.

It also adds what the Hub's client lacks: a time limit on requests, and a test of which errors are worth a retry.
"""

import contextlib
import email.utils
import functools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import _http, parse_ratelimit_headers, validate_repo_id

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.run_files import CARD_NAME, Role, published_names
from hf_pretrain.hub.card import is_replaceable, is_unedited

_REFUSALS = (401, 402, 403)
_TOKEN_ADVICE = "Run `hf auth login`, or set HF_TOKEN, with a token that may write"
_TEXT_SUFFIXES = (".md", ".json", ".py", ".jinja")
_SECONDS_OF_SILENCE = {"connecting": 15, "pushing": 90}  # The Hub may take a minute over a large commit.
_LONGEST_WAIT = 600  # Seconds.
# A push with any file of the model deletes the earlier model's other files. The same goes for the tokenizer.
_REPLACED_TOGETHER: list[list[Role]] = [["weights", "model"], ["tokenizer"]]

_time_limits: list[float] = []  # One for each `time_limit` that is open, in any thread.


@dataclass
class Repository:
    """A model repository on the Hub. `connect` adds the owner to a `name` that has none."""

    name: str
    token: str | None = field(default=None, repr=False)
    private: bool | None = None
    revision: str | None = None
    ready_at: float = field(default=0.0, repr=False, compare=False)
    """When the Hub accepts requests again, by `time.monotonic`."""

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.name)
        except HFValidationError:
            advice = "Give NAME or OWNER/NAME, in letters, digits and any of -_."
            raise InputError(f"{self.name!r} cannot name a repository. {advice}") from None
        if huggingface_hub.is_offline_mode():
            raise InputError(f"Cannot push to {self.name} while HF_HUB_OFFLINE is set. Unset it, or push later.")
        self.token = self.token or get_token()
        if not self.token:
            raise InputError(f"Pushing to {self.name} needs a token. {_TOKEN_ADVICE}.")
        if not (self.token.isascii() and self.token.isprintable() and " " not in self.token):
            raise InputError(f"The Hub token holds a space or a stray character. {_TOKEN_ADVICE}.")
        self._api = HfApi(token=self.token, library_name="hf_pretrain")
        self._connected = False

    @contextlib.contextmanager
    def when_ready(self) -> Iterator[None]:
        """Wait for as long as the Hub has asked. If the block fails, remember the wait that the Hub asks for then."""
        seconds = self.seconds_to_wait
        if seconds > _LONGEST_WAIT:
            raise InputError(f"the Hub asks for no more requests in the next {seconds / 60:.0f} minutes")
        if seconds:
            time.sleep(seconds)
        try:
            yield
        except Exception as error:
            self.ready_at = time.monotonic() + _requested_wait(error)
            raise

    @property
    def seconds_to_wait(self) -> float:
        return max(self.ready_at - time.monotonic(), 0)

    def connect(self) -> None:
        """Create the repository and the branch. A refusal is an `InputError`, and any other error is worth a retry."""
        if self._connected:
            return
        try:
            with time_limit("connecting"):
                self._create()
                if self.revision not in (None, "main") and not self._api.revision_exists(self.name, self.revision):
                    self._api.create_branch(self.name, branch=self.revision, exist_ok=True)
        except HfHubHTTPError as error:
            if is_retryable(error):
                raise
            refused = error.response.status_code in _REFUSALS
            advice = f"{_TOKEN_ADVICE} there." if refused else "Check the name, the owner and the revision."
            raise InputError(f"The Hub refuses a push to {self.name} ({self.describe(error)}). {advice}") from None
        self._connected = True

    def _create(self) -> None:
        """Create the repository, or check that the existing one is writable and, if it has to be, private."""
        try:
            self.name = self._api.create_repo(self.name, private=self.private).repo_id
            return
        except HfHubHTTPError as error:
            status = error.response.status_code
            if status not in (409, *_REFUSALS):
                raise
        # A token that is limited to one repository may not create any. With `exist_ok`, read access is enough.
        self.name = self._api.create_repo(self.name, private=self.private, exist_ok=True).repo_id
        if status in _REFUSALS:
            self._api.auth_check(self.name, write=True)
        if self.private and self._api.model_info(self.name).private is False:
            raise InputError(f"{self.name} exists and is public. Make it private on the Hub, or choose another name.")

    def upload(self, folder: Path, message: str) -> CommitInfo:
        """Commit everything in `folder`, and delete earlier files that a loader could mix with it, such as shards.

        `connect` must have succeeded.
        """
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        for name, path in files.items():
            if path.suffix in _TEXT_SUFFIXES and self._holds_token(path):
                raise InputError(f"{name} holds your Hub token. Take it out")
        remote = self._files()
        if is_unedited(files[CARD_NAME].read_bytes()) and not is_replaceable(self.card()):
            notify_once(f"The {CARD_NAME} of {self.name} was written or edited by hand, and stays as it is.")
            del files[CARD_NAME]
        folders = tuple(f"{path.name}/" for path in folder.iterdir() if path.is_dir())
        replaced = {name for name in remote if name.startswith(folders)}
        for roles in _REPLACED_TOGETHER:
            if published_names(files, roles):
                replaced.update(published_names(remote, roles))
        additions = [CommitOperationAdd(name, path) for name, path in files.items()]
        deletions = [CommitOperationDelete(name) for name in sorted(replaced - files.keys())]
        return self._api.create_commit(self.name, additions + deletions, commit_message=message, revision=self.revision)

    def _holds_token(self, path: Path) -> bool:
        """Return whether the file contains the token. A very short one, as a mirror may accept, is in any text."""
        token = str(self.token).encode()
        return len(token) >= 8 and token in path.read_bytes()

    def _files(self) -> set[str]:
        """Return the paths of the files in the repository."""
        try:
            return {file.rfilename for file in self._api.model_info(self.name, revision=self.revision).siblings or ()}
        except HfHubHTTPError as error:
            if error.response.status_code != 404:  # A mirror may not know a repository before its first commit.
                raise
            return set()

    def card(self) -> bytes:
        """Return the repository's README.md, which is empty if there is none."""
        return self._read(self.name, CARD_NAME, self.revision) if CARD_NAME in self._files() else b""

    def config_of(self, other: str) -> dict[str, Any] | None:
        """Return the config.json of another model, or None if the Hub shows this user no such model."""
        try:
            return json.loads(self._read(other, "config.json"))
        except HfHubHTTPError as error:
            if is_retryable(error):
                raise
            return None

    def _read(self, repository: str, name: str, revision: str | None = None) -> bytes:
        with tempfile.TemporaryDirectory() as cache:
            return Path(self._api.hf_hub_download(repository, name, revision=revision, cache_dir=cache)).read_bytes()

    def describe(self, error: BaseException) -> str:
        """Return the error's cause in one line, without the token."""
        inner = _root_cause(error)
        if isinstance(inner, HfHubHTTPError):
            cause = f"{inner.response.status_code} {inner.server_message or inner.response.reason_phrase}"
        else:
            cause = str(inner) or type(inner).__name__
        if inner is not error:
            cause = f"{str(error).rstrip('.')}: {cause}"
        return " ".join(cause.replace(str(self.token), "<token>").split()).rstrip(".")


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status of the response that caused the error, if one did."""
    error = _root_cause(error)
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def is_retryable(error: BaseException) -> bool:
    """Return whether the same request could succeed a little later."""
    status = status_of(error)
    if status is not None:
        return status >= 500 or status in (408, 429)
    error = _root_cause(error)
    # A `ValueError` is a mistake in the request, unless a proxy's error page failed to parse as JSON.
    return not isinstance(error, ValueError) or isinstance(error, json.JSONDecodeError)


def advice_for(error: BaseException) -> str:
    """Return a sentence to append to the report of a failure, if the Hub refused the request."""
    return f" {_TOKEN_ADVICE} there, and check the storage quota." if status_of(error) in _REFUSALS else ""


@contextlib.contextmanager
def time_limit(task: str) -> Iterator[None]:
    """Make requests fail if the Hub stays silent for too long while "connecting" or "pushing".

    The library replaces its client after a connection error, so the limit goes into a wrapper around the client
    factory. The wrapper stays installed, and does nothing outside this context.
    """
    factory = _http._GLOBAL_CLIENT_FACTORY  # There is a public setter, but no getter.
    if getattr(factory, "func", None) is not _limited_client:
        huggingface_hub.set_client_factory(functools.partial(_limited_client, factory))
    seconds = _SECONDS_OF_SILENCE[task]
    _time_limits.append(seconds)
    try:
        yield
    finally:
        _time_limits.remove(seconds)


def _root_cause(error: BaseException) -> BaseException:
    """Unwrap the `RuntimeError`, naming only the file, that the client raises for any failure of an upload."""
    while type(error) is RuntimeError and error.__cause__ is not None:
        error = error.__cause__
    return error


def _requested_wait(error: BaseException) -> float:
    """Return the seconds that the Hub asks clients to wait, in `Retry-After` or its own rate limit header."""
    error = _root_cause(error)
    if not (isinstance(error, HfHubHTTPError) and is_retryable(error)):
        return 0
    retry_after = error.response.headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    if date := email.utils.parsedate_tz(retry_after):
        return max(email.utils.mktime_tz(date) - time.time(), 0)
    rate_limit = parse_ratelimit_headers(error.response.headers)
    return rate_limit.reset_in_seconds if rate_limit and rate_limit.remaining == 0 else 0


def _limited_client(factory: Callable[[], Any]) -> Any:
    """Return a client from `factory` that applies the open `time_limit` to each request."""
    client = factory()
    client.event_hooks["request"].append(_apply_time_limit)
    return client


def _apply_time_limit(request: Any) -> None:
    """Set a timeout on each phase of the request that has none."""
    if limit := max(_time_limits, default=None):
        request.extensions["timeout"] = {phase: wait or limit for phase, wait in request.extensions["timeout"].items()}
