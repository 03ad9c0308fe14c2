"""What a compiled program writes and reads, from its HLO. These are counts, not timings."""

import math
import re
from typing import NamedTuple

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
_LINE = re.compile(r"\s*(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")


class Instruction(NamedTuple):
    name: str
    sizes: list[int]  # of its results, in bytes
    kind: str
    rest: str


class Write(NamedTuple):
    bytes: int
    turns: int | None  # of the loops around it; None if their trip count is not known
    instruction: Instruction


def _bytes(types):
    found = re.findall(r"(pred|[a-z]+\d+)\[([\d,]*)\]", types)
    return [
        math.prod(map(int, filter(None, shape.split(",")))) * int(re.sub(r"\D", "", name) or 8) // 8
        for name, shape in found
    ]


def computations(hlo):
    """Each one's instructions by name, with the root last. The main one is "ENTRY"."""
    found = {}
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%?([\w.\-]+) \(.*\{$", line):
            current = found["ENTRY" if header[1] else header[2]] = {}
        elif found and (match := _LINE.match(line)):
            current[match[2]] = Instruction(match[2], _bytes(match[3]), match[4], match[5])
    return found


def writes(hlo):
    """One for each operation that runs. An update in place counts only what it changes."""
    program = computations(hlo)

    def operands(instruction, within):
        names = re.findall(r"%([\w.\-]+)", instruction.rest.split("), ")[0])
        return [within[name] for name in names if name in within]

    def written(instruction, within):
        if instruction.kind == "fusion":
            inner = program[re.search(r"calls=%([\w.\-]+)", instruction.rest)[1]]
            return written(list(inner.values())[-1], inner)
        if instruction.kind in ("tuple", "bitcast"):
            return sum(written(x, within) for x in operands(instruction, within))
        if instruction.kind in ("dynamic-update-slice", "scatter"):
            return sum(operands(instruction, within)[1 + (instruction.kind == "scatter")].sizes)
        # cuBLAS's second result is its workspace.
        return instruction.sizes[0] if instruction.kind == "custom-call" else sum(instruction.sizes)

    def walk(name, turns):
        for each in program[name].values():
            if each.kind == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', each.rest)
                body = re.search(r"body=%([\w.\-]+)", each.rest)[1]
                yield from walk(body, turns * int(known[1]) if known and turns else None)
            elif each.kind in ("call", "conditional"):
                for inner in re.findall(r"%([\w.\-]+)", each.rest):
                    yield from walk(inner, turns) if inner in program else ()
            elif each.kind not in _FREE:
                yield Write(written(each, program[name]), turns, each)

    return list(walk("ENTRY", 1))


def bytes_written(hlo):
    return sum(each.bytes * each.turns for each in writes(hlo))
