"""Fixtures that run one suite over every back end."""

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--network", action="store_true", help="also run tests that download models")
    parser.addoption("--huge", action="store_true", help="also run tests that need over 10 GB")


def pytest_collection_modifyitems(config, items):
    for option in ("network", "huge"):
        for item in items:
            if item.get_closest_marker(option) and not config.getoption(option):
                item.add_marker(pytest.mark.skip(reason=f"needs --{option}"))


@pytest.fixture(params=["xla", "kernel"])
def implementation(request):
    """The value for `implementation=`. "kernel" means those of JAX's default device."""
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
