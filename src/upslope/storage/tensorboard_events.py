"""Encodes the three kinds of event that a run writes for TensorBoard.

TensorBoard's own package would add 60 MB to every install, for about forty bytes an event. An event
is a protocol buffer, whose field numbers are those of TensorBoard's `event.proto` and
`summary.proto`. A file is a sequence of events, each framed as a TFRecord.
"""

import math
import struct
import time
from collections.abc import Mapping

import google_crc32c

EVENT_FILE_PREFIX = "events.out.tfevents."
"""TensorBoard finds event files by this name. The time at which the file was begun follows it."""

# The fields of `Event`.
_WALL_TIME = 1
_STEP = 2
_FILE_VERSION = 3
_SUMMARY = 5
_SESSION_LOG = 7

# The fields of the messages inside it.
_SUMMARY_VALUE = 1
_VALUE_TAG = 1
_VALUE_NUMBER = 2
_SESSION_STATUS = 1
_STATUS_START = 1

# How a field's bytes are laid out.
_VARINT = 0
_FLOAT64 = 1
_BYTES = 2
_FLOAT32 = 5

_CHECKSUM_OFFSET = 0xA282EAD8
"""TFRecord's own constant."""


def opening_events(step: int) -> bytes:
    """Encode the start of a file. TensorBoard then drops what earlier files hold beyond `step`."""
    version = _bytes_field(_FILE_VERSION, b"brain.Event:2")
    start = _bytes_field(_SESSION_LOG, _integer_field(_SESSION_STATUS, _STATUS_START))
    # A start event makes TensorBoard drop earlier points from its own step on, so it gets the next.
    return _record(0, version) + _record(step + 1, start)


def scalars_event(step: int, scalars: Mapping[str, float]) -> bytes:
    """Encode one point of each named curve."""
    points = []
    for name, number in scalars.items():
        tag = _bytes_field(_VALUE_TAG, name.encode(errors="replace"))
        points.append(_bytes_field(_SUMMARY_VALUE, tag + _float_field(_VALUE_NUMBER, number)))
    return _record(step, _bytes_field(_SUMMARY, b"".join(points)))


def _record(step: int, fields: bytes) -> bytes:
    """Make an event of the time, the step and these fields, and frame it as a TFRecord."""
    wall_time = _key(_WALL_TIME, _FLOAT64) + struct.pack("<d", time.time())
    event = wall_time + _integer_field(_STEP, step) + fields
    length = struct.pack("<Q", len(event))
    return length + _masked_checksum(length) + event + _masked_checksum(event)


def _masked_checksum(content: bytes) -> bytes:
    """Return the CRC-32C as TFRecord stores it: rotated right by 15 bits, plus a constant."""
    checksum = google_crc32c.value(content)
    rotated = checksum >> 15 | checksum << 17
    return struct.pack("<I", (rotated + _CHECKSUM_OFFSET) & 0xFFFFFFFF)


def _integer_field(field: int, number: int) -> bytes:
    return _key(field, _VARINT) + _varint(number)


def _float_field(field: int, number: float) -> bytes:
    """Encode a number as a float32. One that is too large for that becomes infinite."""
    try:
        content = struct.pack("<f", number)
    except OverflowError:
        content = struct.pack("<f", math.copysign(math.inf, number))
    return _key(field, _FLOAT32) + content


def _bytes_field(field: int, content: bytes) -> bytes:
    return _key(field, _BYTES) + _varint(len(content)) + content


def _key(field: int, layout: int) -> bytes:
    """Encode the byte that starts a field: its number, and how its value is laid out."""
    return bytes([field << 3 | layout])


def _varint(number: int) -> bytes:
    """Encode a whole number as bytes that hold seven of its bits each, the lowest bits first.

    The top bit is set in every byte but the last.
    """
    groups = []
    while number >= 0x80:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    groups.append(number)
    return bytes(groups)
