"""The bytes that plain XLA moves on a GPU, which a release of XLA can change unnoticed."""

import re
import statistics

import jax
import pytest

import jnorm
from benchmarks import gpu_compiler, suites
from benchmarks.case import BOTH, FORWARD

# The cases that move more than 1.05 times their peer's bytes. docs/performance.md says why.
BOUNDS = {
    ("softmax 8192x16384 bfloat16", BOTH): 1.51,
    ("int8_norm 32768x4096 bfloat16", BOTH): 1.4,
    ("mamba_norm 32768x4096 float32", BOTH): 1.16,
}
# A bfloat16 softmax saves its input too, for a correctly rounded gradient.
MEMORY_BOUNDS = {("transformer", FORWARD): 1.05, ("transformer", BOTH): 1.45}


@pytest.fixture(scope="module")
def device(request):
    if not (card := request.config.getoption("card")):
        pytest.skip("needs --card, and JAX's CUDA plugin")
    return gpu_compiler.described_device(card)


def test_no_more_bytes_than_the_peers(device):
    ratios, too_high = [], {}
    for case in suites.GPU_COMPILER:
        for phase in case.phases:
            ours, theirs = gpu_compiler.passes(case, phase, device)
            assert ours >= 1
            ratios.append(ours / theirs)
            if ratios[-1] > BOUNDS.get(
                (case.name.removesuffix(" float32_parameters"), phase), 1.05
            ):
                too_high[case.name, phase] = ratios[-1]
    assert too_high == {}
    assert statistics.geometric_mean(ratios) <= 0.9


def test_a_long_pair_of_column_sums_is_added_in_a_tree(device):
    x = jax.ShapeDtypeStruct((1 << 22, 64), "float32")
    step = jax.jit(lambda x: jnorm.batch_norm(x, implementation="xla"))
    text = gpu_compiler.compiled(step, (x,), device).as_text()
    partial_sums = re.findall(r"= \(f32\[(?:1,)?(\d+),64,2\]\S*, f32\S+\) reduce\(", text)
    assert max(map(int, partial_sums)) >= 512


@pytest.mark.parametrize("phase", [FORWARD, BOTH])
@pytest.mark.parametrize("block", suites.GPU_COMPILER_BLOCKS[::2], ids=lambda block: block.model)
def test_a_block_moves_no_more_bytes_than_flax(block, phase, device):
    traffic, memory = gpu_compiler.block_ratios(block, phase, device)
    # At inference, a ResNet block is level with Flax's but for a few small arrays.
    assert traffic <= (1.0005 if (block.model, phase) == ("resnet_block", FORWARD) else 1)
    assert memory <= MEMORY_BOUNDS.get((block.model, phase), 1.001)
