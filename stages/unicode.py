"""Every file that a user gives as text is decoded here."""

import json

from stages.errors import InputError


def decode_text(data: bytes, where: object) -> str:
    """Return the text of UTF-8 or UTF-16 bytes, without a byte order mark. Errors name `where`."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{where}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def decode_lines(data: bytes, where: object) -> str:
    """Return the text as `decode_text` does, with every kind of line end made a line feed."""
    return decode_text(data, where).replace("\r\n", "\n").replace("\r", "\n")
