"""Fixtures that run one suite over every back end."""

import collections
import gc
import os
import re
import zlib

import gpu_support
import jax
import pytest
from gpu_support import LAUNCH_SHAPES, gpu_backend
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from xla_forms import OTHER_FORMS, in_form

from benchmarks.described_cards import CARDS
from benchmarks.gpu_figures import using

# The suite's time goes into compiling tiny programs, which splitting them up only slows down.
os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.getenv('XLA_FLAGS', '')}"
gc.set_threshold(50_000)  # JAX's caches make every collection long.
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

# On a real GPU, the tests that ask for a kernel where docs/gpu.md says that there is none.
EXPECTED_REFUSALS = {
    "GPU kernels do not have the dtype (float|u?int)64": "",
    "GPU kernels keep sums over rows in shared memory": "tests/test_norms.py::test_widths_and",
}


def pytest_addoption(parser):
    parser.addoption("--network", action="store_true", help="also run tests that download models")
    parser.addoption("--huge", action="store_true", help="also run tests that need over 10 GB")
    parser.addoption("--slow", action="store_true", help="also run tests that take minutes")
    parser.addoption("--card", choices=CARDS, help="compile and emulate GPU code for this card")
    parser.addoption("--full", action="store_true", help="run every case of the large grids")
    parser.addoption("--one-in", type=int, default=16, help="sample one in so many of those cases")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs GPU kernels, so it needs a GPU or --card")
    gpu_support.card = config.getoption("card") or gpu_support.card


def pytest_collection_modifyitems(config, items):
    if not config.getoption("card") and jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU, or --card"))
    for option in ("network", "huge", "slow"):
        for item in items:
            if item.get_closest_marker(option) and not config.getoption(option):
                item.add_marker(pytest.mark.skip(reason=f"needs --{option}"))
    if not (config.getoption("full") or config.getoption("slow")):
        keep_a_sample_of_each_grid(items, config.getoption("one_in"))


def keep_a_sample_of_each_grid(items, one_in):
    """Each test that is marked `grid` runs the same few of its cases in every run."""
    grids = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("grid") and not item.get_closest_marker("skip"):
            grids[item.function].append(item)
    for cases in grids.values():
        cases.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        for item in cases[1 + len(cases) // one_in :]:
            item.add_marker(pytest.mark.skip(reason="needs --full"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Any refusal that is not listed is a failure, and so is every refusal in the emulator."""
    try:
        return (yield)
    except ValueError as error:
        for reason, tests in EXPECTED_REFUSALS.items() if jax.default_backend() == "gpu" else ():
            if item.nodeid.startswith(tests) and re.search(f"because {reason}", str(error)):
                pytest.skip(str(error))
        raise


@pytest.fixture(params=["xla", "kernel"])
def implementation(request):
    """The value for `implementation=`. "kernel" means those of JAX's default device."""
    return request.param


_GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in LAUNCH_SHAPES]


@pytest.fixture(params=["xla", "kernel", *OTHER_FORMS, *_GPU_BACKENDS])
def every_backend(request):
    """Like `implementation`, with XLA's other forms and each launch shape of the GPU kernels."""
    if request.param in OTHER_FORMS:
        with in_form(request.param):
            yield "xla"
    elif request.param in LAUNCH_SHAPES:
        with using(gpu_backend(LAUNCH_SHAPES[request.param])):
            yield "kernel"
    else:
        yield request.param


@pytest.fixture
def gpu_kernels():
    """Makes "kernel" mean the GPU's, in the launch shapes that a user would get."""
    with using(gpu_backend()):
        yield


@pytest.fixture
def card(request):
    """The name of the card to compile for, in a process that has no GPU."""
    if jax.default_backend() == "gpu" or not request.config.getoption("card"):
        pytest.skip("needs --card, and JAX_PLATFORMS=cpu")
    return request.config.getoption("card")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
