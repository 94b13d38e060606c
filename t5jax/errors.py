"""The errors that commands print, and the classification of other libraries' errors.

A transient fault is retried and then exits with status 75, on which the launchers restart the job.
A permanent one exits with status 1. `classify_error` alone distinguishes them.
"""

import difflib
import enum
import errno
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

_RETRY_DELAYS_SECONDS = (0.1, 0.5, 1, 2, 4, 8)
# A call that has taken longer than this has been retried by its own library, as gcsfs does.
_RETRY_TIMEOUT_SECONDS = 20


class UserError(Exception):
    """An error that the user can fix. Commands print its message without a traceback.

    The message names the cause and the setting to change.
    """

    exit_status = 1


class TransientError(UserError):
    """A failure of the network or of another host. Restarting the job may succeed."""

    exit_status = os.EX_TEMPFAIL


class Fault(enum.Enum):
    """The category of an exception. Earlier members take precedence in `classify_error`."""

    TRANSIENT = enum.auto()
    """A network, a server, a disk or a device has failed, and may recover."""
    MEMORY = enum.auto()
    """The host is out of memory."""
    PERMANENT = enum.auto()
    """The operation was rejected, such as for lack of permission, disk space or device memory."""
    DATA = enum.auto()
    """The storage is reachable, but the data is missing, truncated or malformed."""
    UNKNOWN = enum.auto()


_TRANSIENT_ERRNOS = frozenset(
    getattr(errno, name, None)  # Not every system defines all of them.
    for name in (
        *("EIO", "ESTALE", "EAGAIN", "EBUSY", "EINTR", "ETIMEDOUT", "ENOLINK", "EREMOTEIO"),
        *("ECONNABORTED", "ECONNREFUSED", "ECONNRESET", "ENOTCONN", "ESHUTDOWN", "ECOMM"),
        *("ENETDOWN", "ENETRESET", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH", "ENOBUFS"),
    )
) - {None}
_TRANSIENT_HTTP_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
# Abseil's status codes, which TensorStore, XLA and TensorFlow share.
_FAULTS_BY_STATUS = {
    **dict.fromkeys(("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED"), Fault.TRANSIENT),
    **dict.fromkeys(("PERMISSION_DENIED", "UNAUTHENTICATED"), Fault.PERMANENT),
    "RESOURCE_EXHAUSTED": Fault.PERMANENT,
    **dict.fromkeys(("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE"), Fault.DATA),
    **dict.fromkeys(("FAILED_PRECONDITION", "INVALID_ARGUMENT"), Fault.DATA),
}
# By qualified name, so that classifying an error imports none of these libraries.
_TRANSIENT_TYPES = frozenset(
    {
        "aiohttp.ClientConnectionError",
        "aiohttp.ClientPayloadError",
        "gcsfs.ChecksumError",
        "google.TransportError",
        "httpx2.TransportError",
        "requests.ChunkedEncodingError",
        "requests.ConnectionError",
        "requests.Timeout",
        "tensorflow.AbortedError",
        "tensorflow.DeadlineExceededError",
        "tensorflow.UnavailableError",
    }
)
# TensorStore raises only ValueError. It serializes the status as "CODE: text [payload='value']".
STATUS_PREFIX = re.compile(r"([A-Z_]+): ")
_STATUS_PAYLOAD = re.compile(r" \[(os_error_code|http_response_code)='(\d+)'\]")


def classify_error(error: BaseException) -> Fault:
    """Classifies by type, errno and status code, through the whole chain of causes.

    A fault of the environment anywhere in the chain takes precedence over `Fault.DATA`.
    """
    faults = set(map(_classify_single_error, _iterate_causes(error)))
    return next(fault for fault in Fault if fault in faults or fault is Fault.UNKNOWN)


def wrap_error(error: BaseException, message: str, advice: str = "") -> UserError:
    """Returns a `TransientError` if `error` is transient, and otherwise a `UserError`.

    Args:
        error: the original exception. Its root cause is appended to `message` in parentheses.
        message: the operation that failed, without a final period.
        advice: a sentence that is appended unless the fault is transient.
    """
    message = f"{message} ({describe_error(error)})."
    if classify_error(error) is Fault.TRANSIENT:
        return TransientError(f"{message} The fault may be temporary: run the same command again.")
    return UserError(f"{message} {advice}".rstrip())


def describe_error(error: BaseException) -> str:
    """Returns one line on the first classified cause of `error`, which wrappers often omit."""
    classified_causes = (
        e for e in _iterate_causes(error) if _classify_single_error(e) is not Fault.UNKNOWN
    )
    cause = next(classified_causes, error)
    payloads = dict(_STATUS_PAYLOAD.findall(str(cause)))  # They come after several long paths.
    if "os_error_code" in payloads:
        return os.strerror(int(payloads["os_error_code"]))
    if "http_response_code" in payloads:
        return f"HTTP status {payloads['http_response_code']}"
    return get_first_line(cause) or type(cause).__name__


def get_exit_status(error: BaseException) -> int:
    """Returns `error.exit_status` if it exists, and otherwise the status of its category."""
    error_type = TransientError if classify_error(error) is Fault.TRANSIENT else UserError
    return getattr(error, "exit_status", error_type.exit_status)


def retry_transient[T](function: Callable[[], T]) -> T:
    """Calls `function`, which must be idempotent, again after each transient fault, with backoff.

    The last error is raised unchanged.
    """
    deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            return function()
        except Exception as error:
            if classify_error(error) is not Fault.TRANSIENT or time.monotonic() > deadline:
                raise
        time.sleep(delay)
    return function()


def call_with_timeout[T](function: Callable[[], T], timeout_seconds: float) -> T:
    """Returns `function()`, which runs on a daemon thread.

    Raises:
        TimeoutError: after `timeout_seconds`. The thread is not interrupted.
    """
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=resolve_future, daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    if not future.done():
        raise TimeoutError(f"timed out after {timeout_seconds:,.0f} seconds")
    return future.result()


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _classify_single_error(error: BaseException) -> Fault:
    type_names = {
        f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(error).__mro__
    }
    if isinstance(error, TransientError | TimeoutError | ConnectionError | socket.gaierror):
        return Fault.TRANSIENT
    if type_names & _TRANSIENT_TYPES:
        return Fault.TRANSIENT
    if isinstance(error, MemoryError):
        return Fault.MEMORY
    response = getattr(error, "response", None)
    http_status = getattr(error, "code", None) or getattr(response, "status_code", None)
    if isinstance(http_status, int) and 400 <= http_status < 600:
        return _classify_http_status(http_status)
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return Fault.DATA
    if isinstance(error, OSError):
        return _classify_errno(error.errno)
    if type(error) is ValueError or "jax.JaxRuntimeError" in type_names:
        return _classify_status(str(error))
    return Fault.UNKNOWN


def _classify_status(status: str) -> Fault:
    payloads = dict(_STATUS_PAYLOAD.findall(status))
    if "os_error_code" in payloads:
        return _classify_errno(int(payloads["os_error_code"]))
    http_status = int(payloads.get("http_response_code", 0))
    if http_status >= 400:
        return _classify_http_status(http_status)
    prefix = STATUS_PREFIX.match(status)
    return _FAULTS_BY_STATUS.get(prefix[1] if prefix else "", Fault.UNKNOWN)


def _classify_errno(error_number: int | None) -> Fault:
    if error_number in _TRANSIENT_ERRNOS:
        return Fault.TRANSIENT
    if error_number == errno.ENOMEM:
        return Fault.MEMORY
    return Fault.DATA if error_number == errno.ENOENT else Fault.PERMANENT


def _classify_http_status(status: int) -> Fault:
    if status in _TRANSIENT_HTTP_STATUSES:
        return Fault.TRANSIENT
    return Fault.DATA if status in (404, 416) else Fault.PERMANENT


def format_suggestions(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the `known` names closest to `name`, or "" if none is."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0.7)
    if not matches:
        return ""
    return f" Did you mean {' or '.join(by_lower_case[match] for match in matches)}?"


def get_first_line(error: BaseException) -> str:
    """Returns the first line of the message of `error`, truncated to 200 characters."""
    return str(error).strip().partition("\n")[0][:200]
