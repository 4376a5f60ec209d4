"""The private Ray names that `jobs/local_cluster.py` overrides. No test here starts a cluster."""

import inspect
import os
from pkgutil import resolve_name

import pytest

from unbluff.errors import UnbluffError

ray = pytest.importorskip("ray")

from unbluff.jobs.local_cluster import PRIVATE_OVERRIDES, start_local_cluster  # noqa: E402


def get_private_values():
    return [getattr(resolve_name(owner_name), attribute) for owner_name, attribute in PRIVATE_OVERRIDES]


@pytest.mark.parametrize(
    ("function_name", "expected_source"),
    [
        ("ray._private.services:get_node_ip_address", "if not ray_constants.ENABLE_RAY_CLUSTER:"),
        ("ray._private.node:Node.start_head_processes", "self.start_api_server("),
        ("ray._private.ray_constants", '"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"'),
    ],
)
def test_ray_still_uses_the_overridden_name(function_name, expected_source):
    message = f"Ray {ray.__version__} changed {function_name}. Update unbluff/jobs/local_cluster.py."
    try:
        source = inspect.getsource(resolve_name(function_name))
    except (ImportError, AttributeError):
        pytest.fail(message)
    assert expected_source in source, message


def test_overrides_apply_only_during_init(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    original_values, original_environment, observed = get_private_values(), dict(os.environ), []

    def record_settings(*args, **kwargs):
        observed.extend([*get_private_values(), os.environ["RAY_USAGE_STATS_ENABLED"]])

    monkeypatch.setattr(ray, "init", record_settings)
    start_local_cluster()
    assert observed == [*PRIVATE_OVERRIDES.values(), "0"]
    assert (get_private_values(), dict(os.environ)) == (original_values, original_environment)


@pytest.mark.parametrize(("owner_name", "attribute"), PRIVATE_OVERRIDES)
def test_cluster_does_not_start_without_a_private_name(owner_name, attribute, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *args, **kwargs: pytest.fail("ray.init was called"))
    monkeypatch.delattr(resolve_name(owner_name), attribute)
    with pytest.raises(UnbluffError, match=f"has no {attribute}"):
        start_local_cluster()
