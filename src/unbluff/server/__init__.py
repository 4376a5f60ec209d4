"""An OpenAI-compatible HTTP server for a guard."""

from importlib.util import find_spec

from unbluff.errors import UnbluffError

if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
    raise UnbluffError("Serving needs the serve extra: pip install '.[serve]'")
