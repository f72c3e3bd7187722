"""Escaping of text for CSV cells and UTF-8 output."""

_ESCAPED_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")


def escape_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.startswith(_ESCAPED_PREFIXES) else text


def unescape_cell(cell: str) -> str:
    return cell.removeprefix("'")


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which file names and JSON escapes can contain and UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
