import re
from pathlib import Path


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.M | re.S)
