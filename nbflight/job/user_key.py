"""A random key that only this user can read, made in the home folder on first use.

Hosts that share the home folder share the key. It never leaves them: only what is derived from it does.
"""

from __future__ import annotations

import hmac
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from nbflight.errors import FlightError

PATH = "~/.nbflight/key"
MIN_SECRET = 16


def derive(purpose: str, text: str) -> str:
    """Raises FlightError if there is no key that can be trusted."""
    return _derive(_key(), purpose, text)


def digests(strings: dict[str, str]) -> dict[str, str]:
    """For each name, ``<key's id>:<digest>``. Without the key, a digest tells nothing of its string."""
    try:
        key = _key() if strings else b""
    except FlightError:
        return {}
    return {
        name: f"{_derive(key, 'id', '')[:8]}:{_derive(key, f'variable {name}', text)[:16]}"
        for name, text in strings.items()
    }


def from_environment() -> str:
    """NBFLIGHT_SECRET takes the key's place, for hosts that share no home folder."""
    secret = os.environ.get("NBFLIGHT_SECRET", "")
    if 0 < len(secret) < MIN_SECRET:
        raise FlightError(
            f"the link between hosts needs NBFLIGHT_SECRET to have {MIN_SECRET} characters or more"
        )
    return secret


def allows_remote_code() -> bool:
    """A user who sets their own secret lets the hosts that have it evaluate expressions here."""
    return bool(os.environ.get("NBFLIGHT_SECRET"))


def _derive(key: bytes, purpose: str, text: str) -> str:
    return hmac.new(key, f"{purpose}\0{text}".encode(errors="surrogatepass"), "sha256").hexdigest()


def _key() -> bytes:
    if secret := from_environment():
        return os.fsencode(secret)
    try:
        path = Path(PATH).expanduser()
        if not path.exists():
            _make(path)
        with path.open("rb") as file:
            key = file.read().strip()
            about = os.fstat(file.fileno())
    except (OSError, RuntimeError) as error:  # RuntimeError: there is no home folder.
        raise FlightError(f"{PATH} cannot be used ({getattr(error, 'strerror', error)})") from None
    if about.st_uid != os.geteuid() or about.st_mode & 0o077:
        raise FlightError(f"{PATH} is open to other users, so it is not used")
    if len(key) < MIN_SECRET:
        raise FlightError(f"{PATH} is too short to be a key")
    return key


def _make(path: Path) -> None:
    """Many hosts may do this at once. A hard link appears complete and only once, also on NFS."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
        file.write(os.urandom(32).hex().encode())
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)
