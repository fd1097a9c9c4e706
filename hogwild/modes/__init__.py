"""The ways of working: what runs in a worker, an evaluator, a pool or across nodes."""

WORKER_MODULES = ("hogwild.modes.worker", "hogwild.modes.evaluator", "hogwild.modes.sync", "torch._dynamo")
"""What the fork server imports once for all children of `train`. Building any optimizer imports the last."""
