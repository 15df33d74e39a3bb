import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / path).read_text(), re.M | re.S)


def python_blocks(page):
    return blocks(f"docs/guides/{page}", "python")


def code_in(text):
    return "\n".join(re.findall(r"^```\w+\n.*?^```|`[^`\n]+`", text, re.M | re.S))
