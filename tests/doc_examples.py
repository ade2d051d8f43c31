"""The Python examples of the manual, so that tests run the very code that users copy."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def recipe(page, name):
    """The function or class `name`, from the one example of the page that defines it."""
    definition = re.compile(rf"^(def|class) {name}\b", re.MULTILINE)
    [source] = filter(definition.search, EXAMPLE.findall((ROOT / "docs" / page).read_text()))
    names = {}
    exec(compile(source, page, "exec"), names)
    return names[name]
