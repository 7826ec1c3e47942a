"""Reads the text files that users write."""

from pathlib import Path

from dreamer_tf.errors import UsageError


def read_text(path: Path) -> str:
    """The file as UTF-8, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
