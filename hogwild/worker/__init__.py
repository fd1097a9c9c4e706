"""What runs in a worker: the training loop, the step and the update."""

WORKER_MODULES = (
    "hogwild.jit.precompiled",
    "hogwild.strategies",
    "hogwild.probe.probe",
    "hogwild.evaluation.evaluator",
)
"""What the fork server imports once for all children of `train`."""
