from typing import Any

# The module is private, and only the typed wrappers of this package call it.
def __getattr__(name: str) -> Any: ...
