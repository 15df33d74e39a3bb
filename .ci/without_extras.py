"""Run where the wheel alone is installed: the core imports, and each adapter names the extra that it needs."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

import deadreckon
from deadreckon import adapters

present = [name for name in ("agents", "langgraph", "grpc", "mcp", "pydantic_ai") if find_spec(name)]
assert not present, f"the core brought along {present}"
for name in deadreckon.__all__:
    getattr(deadreckon, name)
import_module("deadreckon.adapters.ledgered")

for module in pkgutil.iter_modules(adapters.__path__):
    try:
        import_module(f"{adapters.__name__}.{module.name}")
    except (ModuleNotFoundError, deadreckon.UsageError) as error:
        assert "pip install 'deadreckon[" in str(error), f"{module.name}: {error}"
        print(error)
