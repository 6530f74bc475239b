"""The parts of the pass `attention`, in the order in which they work.

`paths` finds the nodes between the two products. `site` and `scores` read what they do, and `masks` knows
constant and causal masks. `frames` gives every operand four axes, `layouts` finds where each is best read or
written, and `building` makes the nodes. `standard` takes over ONNX's own Attention node.
"""
