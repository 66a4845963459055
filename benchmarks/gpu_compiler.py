"""Predicts the memory traffic of plain XLA on an NVIDIA GPU, with no GPU.

    pip install ".[examples]" jax-cuda13-pjrt jax-cuda13-plugin nvidia-cuda-nvcc
    python -m benchmarks.gpu_compiler --card A100 rms_norm softmax

It runs XLA's real GPU compiler on jnorm without kernels and on its JAX peer, and adds up the bytes
that each compiled kernel reads and writes. These ops are bound by memory, so bytes predict time for
arrays beyond the cache. Loops are not counted, and on a card the compiler may tune differently.
"""

import argparse
import math
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax

from benchmarks import interfaces, models, steps, suites
from benchmarks.case import BOTH, FORWARD, Case, count_bytes, floats_of
from benchmarks.described_cards import CARDS, described_device
from benchmarks.model_times import ModelCase

_MOVE_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


class Instruction(NamedTuple):
    type: str
    opcode: str
    operands: list[str]
    calls: str | None

    @property
    def arrays(self) -> Iterator[tuple[int, int]]:
        """The bits of an element, and the number of elements, of each result."""
        for bits, shape in re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", self.type):
            yield int(bits or 8), math.prod(int(n) for n in shape.split(",") if n)

    @property
    def elements(self) -> int:
        return sum(count for _, count in self.arrays)

    @property
    def size(self) -> float:
        return sum(bits * count for bits, count in self.arrays) / 8


Computation = dict[str, Instruction]


def _parse(hlo: str) -> dict[str, Computation]:
    computations: dict[str, Computation] = {}
    for line in hlo.splitlines():
        if head := re.match(r"(ENTRY )?(%[\w.\-]+) .*\{$", line):
            current = computations["ENTRY" if head[1] else head[2]] = {}
        elif found := re.match(r"\s+(?:ROOT )?(%\S+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(,|$)", line):
            name, result, opcode, inside, _ = found.groups()
            operands = [inside] if opcode == "parameter" else re.findall(r"%[\w.\-]+", inside)
            calls = re.search(r"calls=(%[\w.\-]+)", line)
            current[name] = Instruction(result, opcode, operands, calls[1] if calls else None)
    return computations


def _parameters(fusion: Computation) -> dict[int, str]:
    return {int(x.operands[0]): name for name, x in fusion.items() if x.opcode == "parameter"}


def _fraction_read(computations: dict[str, Computation], fusion: Computation, name: str) -> float:
    """How much of a value a fusion reads: all of it, unless every use takes a slice."""
    fractions, elements = [], fusion[name].elements
    for user_name, user in fusion.items():
        if name in user.operands:
            if user.opcode in ("slice", "dynamic-slice", "gather") and user.operands[0] == name:
                fractions.append(user.elements / elements)
            elif user.calls:  # A fusion inside the fusion.
                inner = computations[user.calls]
                parameter = _parameters(inner)[user.operands.index(name)]
                fractions.append(_fraction_read(computations, inner, parameter))
            elif user.elements == elements:
                fractions.append(_fraction_read(computations, fusion, user_name))
            else:
                fractions.append(1)
    return max(fractions, default=1)


def bytes_moved(hlo: str) -> float:
    """What all the kernels of a compiled program read and write."""
    computations = _parse(hlo)
    entry, total = computations["ENTRY"], 0.0
    for kernel in entry.values():
        if kernel.opcode not in _MOVE_NOTHING:
            fusion = computations[kernel.calls] if kernel.opcode == "fusion" else {}
            inner = _parameters(fusion)
            read = {
                operand: _fraction_read(computations, fusion, inner[i]) if fusion else 1
                for i, operand in enumerate(kernel.operands)
            }
            total += kernel.size + sum(entry[x].size * fraction for x, fraction in read.items())
    return total


def compiled(step: Any, args: Any, device: Any) -> Any:
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return step.lower(*placed).compile()


def passes(case: Case, phase: str, device: Any) -> tuple[float, float]:
    """The traffic of jnorm and of its peer, as multiples of the bytes of the main input."""
    functions, operands = interfaces.jax_functions(case), case.abstract_operands()
    args = operands, floats_of(jax.eval_shape(functions["jax"], **operands))
    ours, theirs = (
        bytes_moved(compiled(steps.jitted_step(functions[name], phase), args, device).as_text())
        for name in ("jnorm-xla", "jax")
    )
    one_pass = count_bytes(next(iter(operands.values())))
    return ours / one_pass, theirs / one_pass


def block_ratios(case: ModelCase, phase: str, device: Any) -> tuple[float, float]:
    """jnorm's traffic and temporary memory in a whole block, over those of Flax."""
    args = jax.eval_shape(case.initialize, case.input), case.input
    with mock.patch.dict(os.environ, JNORM_IMPLEMENTATION="xla"):
        ours, theirs = (
            compiled(models.step(case.model, library, phase == BOTH), args, device)
            for library in ("jnorm", "jax")
        )
    return (
        bytes_moved(ours.as_text()) / bytes_moved(theirs.as_text()),
        ours.memory_analysis().temp_size_in_bytes / theirs.memory_analysis().temp_size_in_bytes,
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_compiler",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("ops", nargs="*", help="only these ops or recipes")
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument(
        "--seeds", type=int, nargs="+", help="draw shapes that nothing was tuned to"
    )
    args = parser.parse_args(argv)
    cases = suites.random_gpu_compiler(args.seeds) if args.seeds else suites.GPU_COMPILER
    cases = [case for case in cases if case.op in args.ops or not args.ops]
    if not cases:
        parser.error(f"no case has the op {args.ops[0]}")
    device, ratios = described_device(args.card), []
    print(f"Passes over the main input on an {args.card}, predicted by JAX {jax.__version__}.\n")
    print("| Case | Forward, jnorm | Peer | Both ways, jnorm | Peer |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for case in cases:
        pairs = [passes(case, phase, device) for phase in case.phases]
        ratios += [ours / theirs for ours, theirs in pairs]
        cells = [f"{figure:.1f}" for pair in pairs for figure in pair]
        print(f"| {' | '.join([case.name, *cells])} |", flush=True)
    print(f"\njnorm moves {statistics.geometric_mean(ratios):.2f}x its peers' bytes on average.")
    print(f"{sum(ratio > 1.05 for ratio in ratios)} of {len(ratios)} ratios are over 1.05.")
    if not args.ops and not args.seeds:
        print("\n| Over Flax | Bytes, inference | Memory | Bytes, training | Memory |")
        print("| --- | ---: | ---: | ---: | ---: |")
        for block in suites.GPU_COMPILER_BLOCKS:
            figures = [x for phase in (FORWARD, BOTH) for x in block_ratios(block, phase, device)]
            print(f"| {' | '.join([block.name, *(f'{x:.3f}' for x in figures)])} |", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    jax.config.update("jax_platforms", "cpu")
    main()
