"""Starts a Ray cluster that listens only on loopback. This is the only module that uses Ray's private names.

Ray 2.61 has no public API for either override:
- `ray.init(_node_ip_address="127.0.0.1")` substitutes the machine's external address. The environment variable
  that prevents this is read once, when `ray` is imported.
- `include_dashboard=False` still starts the API server, which queries cloud metadata addresses even when usage
  statistics are disabled.
"""

import os
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any

import ray

from unbluff.errors import UnbluffError

# Despite its name, the second variable keeps Ray's child processes on loopback on every system.
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
PRIVATE_OVERRIDES: dict[tuple[str, str], Any] = {
    ("ray._private.ray_constants", "ENABLE_RAY_CLUSTER"): False,
    ("ray._private.node:Node", "start_api_server"): lambda *args, **kwargs: None,
}


def start_local_cluster(**options: Any) -> None:
    """Call `ray.init` with `options`. If Ray lacks one of the private names, nothing is started."""
    with ExitStack() as cleanup:
        for (owner_name, attribute), value in PRIVATE_OVERRIDES.items():
            try:
                owner = resolve_name(owner_name)
                cleanup.callback(setattr, owner, attribute, getattr(owner, attribute))
            except (ImportError, AttributeError):
                raise UnbluffError(
                    f"--ray local cannot restrict Ray {ray.__version__} to this machine: {owner_name} has no "
                    f"{attribute}.\nInstall Ray 2.61, or start a cluster yourself and pass its address."
                ) from None
            setattr(owner, attribute, value)
        for name, value in _ENVIRONMENT.items():
            if name in os.environ:
                cleanup.callback(os.environ.update, {name: os.environ[name]})
            else:
                cleanup.callback(os.environ.pop, name)
            os.environ[name] = value
        # Without TPU=0, Ray queries a metadata address about any TPU that it detects.
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **options)
