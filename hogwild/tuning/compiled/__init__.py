"""The compiled step.

`capture` has Dynamo turn the user's loss into a graph with guards. `tracing` adds the backward pass, `library` has
Inductor compile the result in a helper process, and `update` applies its gradients in place. The graph itself never
writes a weight: Inductor may compute a value early and store it late, which would erase other workers' updates.
"""

COMPILED = "compiled step"
CANNOT_COMPILE = "compile=True, but the step cannot be compiled:"
