"""Checksums over the raw bytes of a cell's file, which verify it without decoding Parquet.

The last entry of the footer holds the length and the CRC-32 of the description's text, and the CRC-32 of all other
bytes of the file. A mismatch proves nothing, as a file may lack this entry: the caller then decodes the file.
"""

from zlib import crc32

_MARKER = b"crc32:"
_FIELD_LENGTH = 8  # hexadecimal digits


def make_checksum_entry(description: bytes) -> bytes:
    """Return the footer entry for the text `description`. `insert_file_checksum` sets its last field."""
    return b"%s%08x%08x%08x" % (_MARKER, len(description), crc32(description), 0)


def insert_file_checksum(content: bytes) -> bytes:
    """Return a file's `content` with the checksum of its other bytes in the entry of `make_checksum_entry`."""
    start = content.rindex(_MARKER) + len(_MARKER) + 2 * _FIELD_LENGTH
    return content[:start] + _compute_file_checksum(content, start) + content[start + _FIELD_LENGTH :]


def has_valid_checksum(content: bytes) -> bool:
    """Return whether a file's `content` is exactly what `insert_file_checksum` returned."""
    start = content.rfind(_MARKER) + len(_MARKER) + 2 * _FIELD_LENGTH
    return content[start : start + _FIELD_LENGTH] == _compute_file_checksum(content, start)


def find_description(content: bytes, prefix: bytes) -> bytes:
    """Return the description that starts with `prefix` in the end of a file, or b"" if its checksum does not match."""
    entry_start, start = content.rfind(_MARKER), content.find(prefix)
    length_start = entry_start + len(_MARKER)
    try:
        description = content[start : start + int(content[length_start : length_start + _FIELD_LENGTH], 16)]
    except ValueError:
        return b""
    return description if content.startswith(b"%08x" % crc32(description), length_start + _FIELD_LENGTH) else b""


def _compute_file_checksum(content: bytes, field_start: int) -> bytes:
    view = memoryview(content)
    return b"%08x" % crc32(view[field_start + _FIELD_LENGTH :], crc32(view[:field_start]))
