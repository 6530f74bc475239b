"""What the pass `attention` reads.

`paths` finds the nodes between the two products, `scores` reads what they do, and `masks` knows constant and
causal masks. `frames` gives every operand four axes, and `layouts` finds where each is best read or written.
"""
