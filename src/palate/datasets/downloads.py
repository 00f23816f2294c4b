"""Download a data set, with retries, resumption and a checksum."""

import hashlib
import io
import re
import time
from contextlib import ExitStack
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

import requests

from palate.exceptions import PalateError
from palate.utils.files import atomic_write
from palate.utils.progress import ProgressCallback, log_info, track_progress

RETRY_DELAYS_SECONDS = (0.5, 1, 2, 4)
_MAX_RETRY_AFTER_SECONDS = 60
_TIMEOUT_SECONDS = 20
_CHUNK_BYTES = 2**16
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_ERRORS = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)


def download_file(url: str, md5: str | None, path: Path) -> None:
    """Save `url` at `path`. If `md5` is None, the expected checksum is read from `url` + ".md5"."""
    hint = (
        f"Set PALATE_MIRROR to the base URL of another copy, or download {path.name} yourself and put it "
        f"at {path}. `sample` and `simulated` need no network."
    )
    log_info(f"Downloading {url} to {path}. Its terms of use are in the README inside it.")
    with atomic_write(path) as temporary_path, temporary_path.open("w+b") as file:
        try:
            expected_checksums = [md5] if md5 else _fetch_checksums(f"{url}.md5")
            _download_with_retries(url, file)
        except requests.RequestException as error:
            raise PalateError(f"Cannot download {url}: {_describe_failure(error)}. {hint}") from error
        file.seek(0)
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        if digest.hexdigest() not in expected_checksums:
            raise PalateError(f"The download of {url} has the wrong checksum, and was deleted. {hint}")


def _fetch_checksums(url: str) -> list[str]:
    content = io.BytesIO()
    _download_with_retries(url, content)
    return re.findall("[0-9a-f]{32}", content.getvalue().decode("latin-1").lower())


def _download_with_retries(url: str, file: BinaryIO) -> None:
    """Write the body of `url` to `file`, and resume from its current size after a transient failure."""
    retry_delays = iter(RETRY_DELAYS_SECONDS)
    max_offset = 0
    advance: ProgressCallback | None = None
    with ExitStack() as progress_stack:
        while True:
            previous_max_offset = max_offset
            try:
                with _request_remainder(url, file) as response:
                    if advance is None:
                        length = response.headers.get("Content-Length", "")
                        total_bytes = int(length) if length.isdecimal() else None
                        label = f"Downloading {url.rpartition('/')[2]}"
                        advance = progress_stack.enter_context(track_progress(label, total_bytes, "bytes"))
                    for chunk in response.iter_content(_CHUNK_BYTES):
                        file.write(chunk)
                        advance(max(file.tell() - max_offset, 0))
                        max_offset = max(file.tell(), max_offset)
                return
            except requests.RequestException as error:
                if max_offset > previous_max_offset:  # Only failures without progress count to the limit.
                    retry_delays = iter(RETRY_DELAYS_SECONDS)
                delay = next(retry_delays, None)
                if delay is None or not _is_transient(error):
                    raise
                delay = max(delay, _get_retry_after(error))
                log_info(f"Retrying in {delay:g} s: {_describe_failure(error)}.")
                time.sleep(delay)


def _request_remainder(url: str, file: BinaryIO) -> requests.Response:
    """Request the bytes that `file` lacks. Empties `file` if the server sends the whole body instead."""
    headers = {"Accept-Encoding": "identity"}  # Byte ranges refer to the encoded body.
    if file.tell():
        headers["Range"] = f"bytes={file.tell()}-"
    response = requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
    if not response.ok:
        response.close()
        response.raise_for_status()
    if response.status_code != HTTPStatus.PARTIAL_CONTENT:
        file.seek(0)
        file.truncate()
    return response


def _is_transient(error: requests.RequestException) -> bool:
    if error.response is not None:
        return error.response.status_code in _TRANSIENT_STATUSES
    return isinstance(error, _TRANSIENT_ERRORS) and _get_certificate_error(error) is None


def _get_retry_after(error: requests.RequestException) -> int:
    header = "" if error.response is None else error.response.headers.get("Retry-After", "")
    return min(int(header), _MAX_RETRY_AFTER_SECONDS) if header.isdecimal() else 0


def _get_certificate_error(error: requests.RequestException) -> str | None:
    """Return OpenSSL's reason, such as "certificate has expired", from the wrapped error's text."""
    match = re.search(r"certificate verify failed: (.+?)\.? \(_ssl", str(error))
    return match[1] if match else None


def _describe_failure(error: requests.RequestException) -> str:
    if error.response is not None:
        return f"the server answered {error.response.status_code}"
    if reason := _get_certificate_error(error):
        return f"the server's TLS certificate failed verification ({reason})"
    if isinstance(error, requests.exceptions.SSLError):
        return "the TLS connection failed"
    if isinstance(error, requests.Timeout):
        return f"the server did not respond within {_TIMEOUT_SECONDS} s"
    if isinstance(error, ValueError):
        return "the URL is invalid"
    return "the connection failed or broke off"
