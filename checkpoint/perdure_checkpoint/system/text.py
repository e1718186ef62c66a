"""Text with surrogates. A file's name or a split stream can put one in a `str`, and UTF-8 has no form for it."""


def is_utf8(text: str) -> bool:
    """Whether it can be encoded as UTF-8, which is so unless it has a surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def escape_surrogates(text: str) -> str:
    """Write each surrogate as its backslash escape."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def repair_surrogates(text: str) -> str:
    """Join each pair of surrogates into its character, and replace each lone one with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
