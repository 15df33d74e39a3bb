"""Phrases that messages share. It imports nothing, so that `--help` stays quick."""


def counted(number: int, thing: str, things: str = "") -> str:
    return f"{number} {thing if number == 1 else things or thing + 's'}"
