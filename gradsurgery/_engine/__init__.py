"""Gradients in, gradients out. It knows nothing of parameters or optimizers.

A *column* is one parameter's gradients, one for each group. `reconciliation` takes the columns
through a rule: `batches` presents them to the kernels, and `weighing` asks the rule.
"""
