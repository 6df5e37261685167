"""The optimizer: what stands between the user's loop and the engine.

`optimizer` is its face, `state` what it keeps between rounds, and `round` one round's course.
`one_pass` and `features` are the rounds that take a single backward pass.
"""
