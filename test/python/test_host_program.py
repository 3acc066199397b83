"""Runs host programs: arena planning, outputs, weights and arithmetic between kernels."""

import operator

import numpy as np
import pytest

import kiln


@pytest.fixture
def build(tmp_path):
    """Compiles a function on the plain path, where every op has a buffer of its own."""

    def compile_text(signature, body):
        path = tmp_path / "model.mlir"
        path.write_text(f"func.func @main{signature} {{\n{body}\n}}")
        return kiln.compile(path, opt_level=0)

    return compile_text


@pytest.mark.parametrize("seed", range(3))
def test_one_plan_keeps_buffers_apart_for_any_shape(build, seed):
    rng = np.random.default_rng(seed)
    types = ["tensor<?x1xi32>", "tensor<?x5xi32>", "tensor<?x40xi32>", "tensor<100xi32>"]
    chains = [[f"%x{kind}"] for kind in range(4)]
    steps, lines = [], []
    for step in range(120):
        kind = rng.integers(4)
        op = ["add", "sub"][rng.integers(2)]
        a, b, t = chains[kind][-1], rng.choice(chains[kind][-5:]), types[kind]
        if a == b:
            op = "add"
        steps.append((f"%v{step}", getattr(operator, op), a, b))
        lines.append(f"%v{step} = kiln.{op} {a}, {b} : ({t}, {t}) -> {t}")
        chains[kind].append(f"%v{step}")
    last = [chain[-1] for chain in chains]
    arguments = ", ".join(f"%x{kind}: {t}" for kind, t in enumerate(types))
    lines.append(f"return {', '.join(last)} : {', '.join(types)}")
    model = build(f"({arguments}) -> ({', '.join(types)})", "\n".join(lines))

    for a, b, c in [(2, 2, 2), (5000, 1, 1), (1, 700, 0), (0, 3, 90), (17, 17, 17), (0, 0, 0)]:
        shapes = [(a, 1), (b, 5), (c, 40), (100,)]
        inputs = [rng.integers(1, 1000, shape, dtype=np.int32) for shape in shapes]
        values = {f"%x{kind}": array for kind, array in enumerate(inputs)}
        for name, op, lhs, rhs in steps:
            values[name] = op(values[lhs], values[rhs])
        for name, actual in zip(last, model(*inputs), strict=True):
            np.testing.assert_array_equal(actual, values[name])


def test_outputs_that_no_kernel_writes(build):
    types = "tensor<?xf32>, tensor<?xf32>, tensor<?xf32>, tensor<20000xi32>, tensor<3xi1>"
    model = build(
        f"(%x: tensor<?xf32>) -> ({types})",
        f"""%y = kiln.neg %x : tensor<?xf32>
        %splat = kiln.constant dense<7> : tensor<20000xi32>
        %flags = kiln.constant dense<[true, false, true]> : tensor<3xi1>
        return %y, %x, %y, %splat, %flags : {types}""",
    )
    x = np.arange(5, dtype=np.float32)
    expected = [-x, x, -x, np.full(20000, 7), [True, False, True]]
    for actual, wanted in zip(model(x), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_equal_weights_are_stored_once(build, tmp_path):
    weight = np.arange(50_000, dtype=np.int32)
    literal = f'dense<"0x{weight.tobytes().hex()}">'
    model = build(
        "() -> (tensor<50000xi32>, tensor<2x25000xi32>)",
        f"""%a = kiln.constant {literal} : tensor<50000xi32>
        %b = kiln.constant {literal} : tensor<2x25000xi32>
        return %a, %b : tensor<50000xi32>, tensor<2x25000xi32>""",
    )
    for actual in model():
        np.testing.assert_array_equal(actual.ravel(), weight)
    model.save(tmp_path / "m.kiln")
    assert (tmp_path / "m.kiln").stat().st_size < 1.5 * weight.nbytes


def test_sizes_that_depend_on_data(build):
    model = build(
        "(%count: tensor<i32>) -> tensor<?xi64>",
        """%loaded = tensor.extract %count[] : tensor<i32>
        %n = arith.index_cast %loaded : i32 to index
        %a = kiln.iota [%n] : tensor<?xi64>
        %b = kiln.neg %a : tensor<?xi64>
        %c = kiln.mul %a, %b : (tensor<?xi64>, tensor<?xi64>) -> tensor<?xi64>
        return %c : tensor<?xi64>""",
    )
    with pytest.raises(kiln.Error, match="-2"):
        model(np.array(-2, np.int32))
    for count in [3, 100_000, 0, 7]:
        np.testing.assert_array_equal(model(np.array(count, np.int32)), -(np.arange(count) ** 2))


def test_scalar_arithmetic_between_kernels(build):
    ops = {
        "addi": operator.add,
        "subi": operator.sub,
        "muli": operator.mul,
        "floordivsi": operator.floordiv,
        "ceildivsi": lambda a, b: -(-a // b),
        "remsi": np.fmod,
        "minsi": min,
        "maxsi": max,
        "xori": operator.xor,
    }
    comparisons = {"eq": operator.eq, "ne": operator.ne}
    for name in ["lt", "le", "gt", "ge"]:
        compare = comparisons[f"s{name}"] = getattr(operator, name)
        comparisons[f"u{name}"] = lambda a, b, compare=compare: compare(a % 256, b % 256)

    lines = [f"%{name} = tensor.extract %t{name}[] : tensor<i8>" for name in "ab"]
    for name in ops:
        lines.append(f"%{name}.0 = arith.{name} %a, %b : i8")
        lines.append(f"%{name} = arith.index_cast %{name}.0 : i8 to index")
    for name in comparisons:
        lines.append(f"%{name}.0 = arith.cmpi {name}, %a, %b : i8")
        lines.append(f"%{name} = arith.index_castui %{name}.0 : i1 to index")
    names = [f"%{name}" for name in [*ops, *comparisons]]
    result = f"tensor<{len(names)}xi64>"
    lines.append(f"%r = kiln.sizes [{', '.join(names)}] : {result}\nreturn %r : {result}")
    model = build(f"(%ta: tensor<i8>, %tb: tensor<i8>) -> {result}", "\n".join(lines))

    for a, b in [(7, 2), (-7, 2), (7, -2), (5, 5), (100, 90), (-128, 127)]:
        exact = [int(op(a, b)) for op in [*ops.values(), *comparisons.values()]]
        actual = model(np.array(a, np.int8), np.array(b, np.int8))
        np.testing.assert_array_equal(actual, np.array(exact).astype(np.int8))
    with pytest.raises(kiln.Error, match="divided by zero"):
        model(np.array(1, np.int8), np.array(0, np.int8))


def test_failed_check_names_its_node_and_values(build):
    model = build(
        '(%x: tensor<?xf32> {kiln.name = "x"}) -> tensor<?xf32>',
        """%c0 = arith.constant 0 : index
        %c4 = arith.constant 4 : index
        %n = tensor.dim %x, %c0 : tensor<?xf32>
        %fits = arith.cmpi sle, %n, %c4 : index
        kiln.assert %fits, "limit {1} is below {0}" [%n, %c4] loc("/embed")
        return %x : tensor<?xf32>""",
    )
    with pytest.raises(kiln.Error, match=r"/embed: limit 4 is below 5 \(input 'x' is \[5\]\)"):
        model(np.ones(5, np.float32))
    np.testing.assert_array_equal(model(np.ones(4, np.float32)), np.ones(4))
