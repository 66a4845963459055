"""Fixtures that run one suite over every back end."""

import contextlib

import jax
import pytest
from gpu_support import HAS_MOSAIC, INTERPRETER, using
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

jax.config.update("jax_num_cpu_devices", 8)
if jax.default_backend() == "gpu":
    jax.config.update("jax_default_matmul_precision", "highest")  # Not TF32.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever modules are loaded, which would defeat the seed.
providers._get_local_constants = providers.Constants


def pytest_addoption(parser):
    parser.addoption("--network", action="store_true", help="also run tests that download models")
    parser.addoption("--huge", action="store_true", help="also run tests that need over 10 GB")
    parser.addoption("--slow", action="store_true", help="also run tests that take minutes")


def pytest_collection_modifyitems(config, items):
    for option in ("network", "huge", "slow"):
        for item in items:
            if item.get_closest_marker(option) and not config.getoption(option):
                item.add_marker(pytest.mark.skip(reason=f"needs --{option}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a shared test where the GPU back end says why it has no kernel for the case."""
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    try:
        return (yield)
    except ValueError as error:
        is_gpu = chosen.get("every_backend") == "gpu_interpreter" or jax.default_backend() == "gpu"
        if is_gpu and "implementation='kernel' is not possible, because GPU kernels" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture(params=["xla", "kernel"])
def implementation(request):
    """The value for `implementation=`. "kernel" means those of JAX's default device."""
    return request.param


@pytest.fixture(params=["xla", "kernel", "gpu_interpreter"])
def every_backend(request):
    """Like `implementation`, and also runs the GPU kernels in Mosaic's interpreter."""
    if request.param != "gpu_interpreter":
        yield request.param
        return
    if not HAS_MOSAIC:
        pytest.skip("GPU kernels need JAX 0.11 or later")
    if jax.default_backend() == "gpu":
        pytest.skip("the GPU runs these kernels itself")
    with using(INTERPRETER):
        yield "kernel"


@pytest.fixture
def gpu_kernels():
    """Makes "kernel" mean the GPU's: on the card if there is one, else in the interpreter."""
    if not HAS_MOSAIC:
        pytest.skip("GPU kernels need JAX 0.11 or later")
    with contextlib.nullcontext() if jax.default_backend() == "gpu" else using(INTERPRETER):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
