"""Downloads that are checked before they are kept."""

import contextlib
import hashlib
import http.client
import sys
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from .archives import read_unpacked
from .atomic import write_bytes
from .reading import FileError

_TIMEOUT, _MAX_BYTES = 20, 1 << 28


def _check(path: Path, md5: str) -> None:
    if hashlib.md5(read_unpacked(path), usedforsecurity=False).hexdigest() != md5:
        raise FileError("its checksum is wrong")


def download(urls: Sequence[str], path: Path, md5: str) -> None:
    """Sees that `path` unpacks to this MD5, fetching it from the first URL that has it."""
    with contextlib.suppress(FileError):
        return _check(path, md5)
    failures, unchecked = [], path.with_name(f".{path.name}.unchecked")
    for url in urls:
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
                print(f"ptxgym: downloading {url}", file=sys.stderr)
                write_bytes(unchecked, response.read(_MAX_BYTES))
            _check(unchecked, md5)
            unchecked.replace(path)
            return None
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{url}: {error}")
        finally:
            unchecked.unlink(missing_ok=True)
    raise FileError(f"cannot download {'; '.join(failures)}")
