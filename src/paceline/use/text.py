"""Class and file names may hold anything. These keep them from acting on what shows them."""


def printable(text: str) -> str:
    """For a terminal: control characters, line breaks and bytes that aren't UTF-8 are spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_cell(text: str) -> str:
    """For a spreadsheet, which would run a cell that starts like a formula, however it is quoted."""
    return (
        "'" + text
        if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
        else text
    )
