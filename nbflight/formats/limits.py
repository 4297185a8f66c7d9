"""How much input nbflight accepts. docs/pytorch-dumps.md and docs/file-format.md state these."""

from nbflight.errors import FlightError

MIB = 1 << 20
MAX_RANKS = 1 << 17
MAX_OPERATIONS = 30_000_000
MAX_DOCUMENT_BYTES = 256 * MIB  # One rank's dump, or the JSON of one recording.
MAX_RECORDING_BYTES = 2048 * MIB
MAX_FILES = 2 * MAX_RANKS
MAX_FOLDER_DEPTH = 8
MAX_EXPANSION = 300
_ALWAYS_ALLOWED_BYTES = 32 * MIB


def check_size(name: str, size: int) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise FlightError(f"{name} is over the limit of {MAX_DOCUMENT_BYTES // MIB} MiB for one document")


def allowed_expansion(packed: int) -> int:
    return max(_ALWAYS_ALLOWED_BYTES, packed * MAX_EXPANSION)


def check_expansion(name: str, packed: int, unpacked: int) -> None:
    if unpacked > allowed_expansion(packed):
        raise FlightError(f"{name} expands to over {MAX_EXPANSION} times its size, which is the limit")


def check_count(name: str, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise FlightError(f"{name} is over the limit of {limit:,} {things}")
