import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / path).read_text(), re.M | re.S)


def python_blocks(page):
    return blocks(f"docs/{page}", "python")
