"""Random graphs that compute with shapes, and random changes to the operands and attributes of a node."""

import re

import numpy as np
import onnx
from shape_claims import runner

from support import model

SIZES = (0, 1, 1, 2, 2, 3, 4, 6)
NUMBERS = (-1, -1, 0, 0, 1, 1, 2, 3, 4, -2, 2**31 - 1, 2**32 + 1, 2**62, 2**63 - 1, -(2**63))


class Graph:
    """Grows node by node, and keeps a node only if the graph still runs."""

    def __init__(self, random):
        self.random, self.lines, self.weights, self.count = random, [], {}, 0
        self.sizes = {name: random.choice(SIZES) for name in "ABC"}
        axes = ("A", "A", "B", "B", "C", 1, 2, 4)
        self.shapes = {name: random.choices(axes, k=random.randint(1, 4)) for name in ("x", "y", "z")}
        self.values = self.feed(self.sizes)

    def feed(self, sizes):
        return {name: np.ones([sizes.get(d, d) for d in shape], "f") for name, shape in self.shapes.items()}

    def proto(self):
        inputs = ", ".join(f"float{shape} {name}".replace("'", "") for name, shape in self.shapes.items())
        text = " ".join(self.lines)
        weights = {name: self.weights[name] for name in re.findall(r"\bc\d+", text)}
        return model(f"({inputs}) => () {{ {text} }}", 19, **weights)

    def node(self, op, *inputs, outputs=1):
        names = [f"v{self.count + index}" for index in range(outputs)]
        self.count += outputs
        self.lines.append(f"{', '.join(names)} = {op}({', '.join(inputs)})")
        return self.random.choice(names)

    def constant(self, *numbers):
        self.weights[name := f"c{len(self.weights)}"] = np.array(numbers, np.int64)
        return name

    def tensor(self):
        names = [name for name, array in self.values.items() if array.dtype == np.float32]
        return self.random.choice(names[-self.random.choice((1, 3, 99)) :])

    def size(self, numbers=NUMBERS[:10], depth=2):
        """A vector of one integer."""
        pick, draw = self.random.choice, self.random.random()
        if draw < 0.25:
            return self.constant(pick(numbers))
        if draw < 0.75 or not depth:
            x = self.tensor()
            return self.node("Gather", self.node("Shape", x), self.constant(self.axis(x)))
        a, b = self.size(numbers, depth - 1), self.size(numbers, depth - 1)
        if draw < 0.78:
            return self.node("Cast<to = 7>", self.node("Cast<to = 6>", a))
        if draw < 0.81:
            return self.node(
                "Where", self.node(pick(("Less", "Equal", "GreaterOrEqual")), a, b), b, self.size()
            )
        op = pick(("Mul", "Mul", "Add", "Sub", "Min", "Max", "Div"))
        return self.node(op, a, self.constant(pick((2, 3, -2))) if op == "Div" else b)

    def vector(self, length, numbers=NUMBERS[:10]):
        return self.node("Concat<axis = 0>", *(self.size(numbers) for _ in range(max(length, 1))))

    def axis(self, x):
        rank = max(self.values[x].ndim, 1)
        return self.random.randrange(-rank, rank)

    def regrouped(self, x):
        """A target as exporters write it: some tensor's sizes, moved about, merged, or left to a -1."""
        like = self.random.choice((x, self.tensor()))
        shape = self.node("Shape", like)
        sizes = [self.node("Gather", shape, self.constant(axis)) for axis in range(self.values[like].ndim)]
        sizes += [self.constant(1)] * (not sizes or self.random.random() < 0.3)
        if self.random.random() < 0.5:
            self.random.shuffle(sizes)
        if len(sizes) > 1 and self.random.random() < 0.4:
            sizes[:2] = [self.node("Mul", *sizes[:2])]
        if self.random.random() < 0.5:
            sizes[self.random.randrange(len(sizes))] = self.constant(-1)
        return self.node("Concat<axis = 0>", *sizes)

    def step(self):
        pick, x, y = self.random.choice, self.tensor(), self.tensor()
        rank, axis, flag = self.values[x].ndim, self.axis(x), pick((0, 0, 1))
        node, size, constant = self.node, self.size, self.constant
        reduction = pick(
            ("ReduceSum", "ReduceMax", "ReduceMean", "ReduceProd", "ReduceL2", "ReduceLogSumExp")
        )
        equation = pick(("ij,jk", "bij,bjk->bik", "...i,...i->...", "...j,j->...j", "i,i->i", "ab,ab->ba"))
        steps = [
            *[lambda: node(f"Reshape<allowzero = {flag}>", x, self.regrouped(x))] * 6,
            lambda: node(f"Reshape<allowzero = {flag}>", x, self.vector(pick((1, 2, 3)))),
            lambda: node(pick(("Add", "Mul", "Max", "Sum", "Pow", "PRelu", "MatMul")), x, y),
            lambda: node("Add", x, y),
            lambda: node(f'Einsum<equation = "{equation}">', x, y),
            lambda: node(f"Concat<axis = {axis}>", x, y, *[self.tensor()] * flag),
            lambda: node("Expand", x, self.vector(pick((1, 2, 3)))),
            lambda: node("Tile", x, self.vector(rank)),
            lambda: node("ConstantOfShape", self.vector(2)),
            lambda: node(
                "Slice", x, size(NUMBERS), size(NUMBERS), constant(axis), constant(pick((1, 1, 2, -1)))
            ),
            lambda: node("Pad", x, self.vector(2, (0, 1, 2)), "", constant(axis)),
            lambda: node(f"Split<axis = {axis}, num_outputs = {2 + flag}>", x, outputs=2 + flag),
            lambda: node(f"Split<axis = {axis}>", x, self.vector(2), outputs=2),
            lambda: node(f"Flatten<axis = {axis}>", x),
            lambda: node("Transpose", x),
            lambda: node(pick(("Squeeze", "Unsqueeze")), x, constant(axis)),
            lambda: node(f"{reduction}<keepdims = {flag}>", x, *[constant(axis)] * pick((0, 1, 1))),
            lambda: node("Cast<to = 1>", node(f"ArgMax<axis = {axis}, keepdims = {flag}>", x)),
            lambda: node(
                "Cast<to = 1>",
                node("Range", *(node("Squeeze", v) for v in (size(), size(), constant(pick((1, 2, -1)))))),
            ),
            lambda: self.vector(3, NUMBERS),
            lambda: node("ReduceProd", self.vector(3, NUMBERS)),
        ]
        pick(steps)()

    def grow(self, steps):
        for _ in range(steps):
            kept = len(self.lines)
            self.step()
            text = " ".join(self.lines[kept:])
            known = {**self.values, **self.weights}
            operands = {name: known[name] for name in re.findall(r"\w+", text) if name in known}
            values = runner(model(f"() => () {{ {text} }}", 19, **operands))({})
            if values is None or any(
                array.ndim > 5 or max((array.size, *array.shape)) > 300 for array in values.values()
            ):
                del self.lines[kept:]
            else:
                self.values.update(values)
        return self.proto()


def resized(feed, random):
    """The feed with one size replaced, on all the axes that have it or on some, or with another small integer."""
    arrays = {name: array for name, array in feed.items() if isinstance(array, np.ndarray)}
    old = random.choice([size for array in arrays.values() for size in array.shape] or [0])
    new, share = random.choice((0, 1, 1, 2, 3, 5, 7, 10)), random.choice((1, 1, 0.5))
    changed = dict(feed)
    for name, array in arrays.items():
        shape = [new if size == old and random.random() < share else size for size in array.shape]
        changed[name] = np.resize(array, shape)
        if array.dtype == np.int64 and 0 < changed[name].size <= 8 and random.random() < 0.3:
            changed[name].flat[random.randrange(changed[name].size)] = random.choice((-1, 0, 1, 2, 3))
    return changed


def with_other_attributes(proto, random):
    """A copy of a one-node model in which some integer attributes, and maybe the opset, are others."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    [node] = copy.graph.node
    version = next(each.version for each in copy.opset_import if each.domain == node.domain)
    given = {each.name: each for each in node.attribute}
    spatial = max(len(copy.graph.input[0].type.tensor_type.shape.dim) - 2, 1) if copy.graph.input else 1
    for name, spec in sorted(onnx.defs.get_schema(node.op_type, version, node.domain).attributes.items()):
        if random.random() > 0.3 or name == "to" or "type" in name:
            continue
        if name in given and not spec.required and random.random() < 0.3:
            del given[name]
        elif name == "auto_pad":
            given[name] = onnx.helper.make_attribute(
                name, random.choice(("SAME_UPPER", "SAME_LOWER", "VALID"))
            )
        elif spec.type == onnx.defs.OpSchema.AttrType.INT:
            numbers = (
                (-2, -1, 0, 1, 2)
                if "axis" in name
                else (1, 2, 3)
                if "_size" in name or "num" in name
                else (0, 1)
            )
            given[name] = onnx.helper.make_attribute(name, random.choice(numbers))
        elif spec.type == onnx.defs.OpSchema.AttrType.INTS:
            length = len(given[name].ints) if name in given else spatial * (1 + (name == "pads"))
            lowest = int("pad" not in name and name not in ("axes", "perm"))
            numbers = [random.randint(lowest, 3) for _ in range(length)]
            given[name] = onnx.helper.make_attribute(name, numbers, attr_type=onnx.AttributeProto.INTS)
    node.ClearField("attribute")
    node.attribute.extend(given.values())
    if not node.domain and random.random() < 0.3:
        copy.opset_import[0].version = random.choice((10, 11, 13, 17, 19))
    return copy
