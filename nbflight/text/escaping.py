"""Makes text from a job or a dump safe to print."""


def printable(text: str) -> str:
    """One line that cannot move the cursor, recolour a terminal or fail to encode."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
