"""Exact gradients in parallel, for work that cannot be batched."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hogwild.errors import WorkerError
from hogwild.model import losses
from hogwild.model.sharing import refuse_unshareable
from hogwild.pool.dispatcher import MOST_CHUNKS, Dispatcher, add_up, shrinking_chunks
from hogwild.pool.service import Call, PoolService, needs_gradient
from hogwild.runtime.process.cpus import available_cpus
from hogwild.runtime.process.limits import refuse_many_workers
from hogwild.runtime.serialization.payload import naming_unpicklable

Key = TypeVar("Key")
_SMALL_GRAPH_SECONDS = 0.005


class Pool:
    """Workers that last for a `with` block and see the caller's optimizer steps through shared memory.

    An exception in a worker raises `WorkerError` and leaves the pool as it was. A worker's death raises
    it too, and loses the graphs of earlier `map` calls. `workers=0` computes in the caller.
    """

    def __init__(self, model: nn.Module | None = None, *, workers: int | None = None) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be an nn.Module or None, not {type(model).__name__}.")
        if workers is not None and (type(workers) is not int or workers < 0):
            raise ValueError(f"`workers` must be a whole number, at least 0, not {workers!r}.")
        self._model = model
        self._count = available_cpus() if workers is None else workers
        refuse_many_workers(self._count)
        self._dispatcher = Dispatcher(nn.Module() if model is None else model, self._count)
        self._lock = threading.RLock()
        self._open = False

    def __enter__(self) -> "Pool":
        if self._count:
            refuse_unshareable(self._dispatcher.model, torch.device("cpu"))
            try:
                self._dispatcher.make_ready()
            except BaseException:
                self._dispatcher.close(gently=False)
                raise
        self._open = True
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._open = False
        self._dispatcher.close(gently=kind is None)

    def backward(self, loss: losses.Loss, samples: Iterable[Any]) -> Tensor:
        """Add to `.grad` the gradient of the mean of `loss(model, sample)`, and return that mean."""
        model = self._need_model("backward")
        loss = losses.loss_of(loss)
        samples = list(samples)
        if not samples:
            raise ValueError("`samples` is empty, so there is no mean to take.")
        if not self._count:
            mean = torch.stack([losses.scalar(loss(model, sample)).reshape(()) for sample in samples]).mean()
            mean.backward()
            return mean.detach()
        function = partial(_scaled_loss, loss, model, 1 / len(samples))
        with self._lock:
            call, leaves = self._write(function, samples, {"loss": loss, "samples": samples})
            answers = self._dispatcher.spread(PoolService.gradients, call, "sample")
            gradients = add_up(handles for _, handles in answers)
        if not gradients:
            raise RuntimeError("no sample's loss depends on a tensor that needs a gradient.")
        # Through autograd, so that hooks run and a computed tensor passes its gradient on.
        torch.autograd.backward([leaves[index] for index in gradients], list(gradients.values()))
        notes = [note for notes, _ in answers for note in notes]
        return torch.tensor(sum(value for value, _ in notes) / len(notes), dtype=notes[0][1], device="cpu")

    def gradients(self, loss: losses.Loss, batches: Mapping[Key, Any]) -> dict[Key, dict[str, Tensor]]:
        """The gradient of `loss(model, batch)` for each batch, by parameter name. Unused ones are left out."""
        model = self._need_model("gradients")
        loss = losses.loss_of(loss)
        if not isinstance(batches, Mapping):
            raise TypeError(f"`batches` must be a dict of batches, not {type(batches).__name__}.")
        keys = list(batches)
        items = list(batches.values())
        names = {id(parameter): name for name, parameter in model.named_parameters() if parameter.requires_grad}
        leaves: list[Any] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups: list[Iterable[tuple[int, Tensor | None]]] = []
        if self._count:
            for start in range(0, len(items), MOST_CHUNKS):
                some = items[start : start + MOST_CHUNKS]
                their_keys = keys[start : start + MOST_CHUNKS]
                chunks = [range(index, index + 1) for index in range(len(some))]
                function = partial(_scaled_loss, loss, model, 1)
                with self._lock:
                    call, leaves = self._write(function, some, {"loss": loss, "batches": some}, chunks)
                    answers = self._dispatcher.spread(PoolService.gradients, call, "batch", their_keys)
                    groups += [add_up([handles]).items() for _, handles in answers]
        else:
            groups = [
                enumerate(torch.autograd.grad(losses.scalar(loss(model, item)), leaves, allow_unused=True))
                for item in items
            ]
        return {
            key: {
                names[id(leaves[index])]: item
                for index, item in group
                if item is not None and id(leaves[index]) in names
            }
            for key, group in zip(keys, groups, strict=True)
        }

    def map(self, fn: Callable[[Any], Any], inputs: Iterable[Any]) -> list[Any]:
        """`[fn(x) for x in inputs]`, computed in the workers. Gradients flow back through it, once."""
        self._need_open()
        items = list(inputs)
        if not (self._count and items):
            return [fn(item) for item in items]
        with self._lock:
            call, leaves = self._write(fn, items, {"fn": fn, "inputs": items})
            graph = _RemoteGraph(self._dispatcher, self._lock, call, leaves)
            is_tracked = any(kind[0] for message in graph.messages for kind in message.kinds)
            tensors = iter(
                _Mapped.apply(graph, *map(leaves.__getitem__, graph.places)) if is_tracked else graph.outputs()
            )
        return [result for message in graph.messages for result in message.open([next(tensors) for _ in message.kinds])]

    def _write(
        self, function: Callable, items: list, named: dict, chunks: list[range] | None = None
    ) -> tuple[Call, list]:
        with naming_unpicklable(named):
            return self._dispatcher.write(function, items, chunks or shrinking_chunks(len(items), self._count))

    def _need_open(self) -> None:
        if not self._open:
            raise RuntimeError("a Pool works inside its block: `with hogwild.Pool(model) as pool:`.")

    def _need_model(self, method: str) -> nn.Module:
        self._need_open()
        if self._model is None:
            raise ValueError(f"pool.{method} needs the model: Pool(model).")
        return self._model


def _scaled_loss(loss: losses.Loss, model: nn.Module, scale: float, sample: Any) -> tuple[Tensor, Any]:
    value = losses.scalar(loss(model, sample))
    return value * scale, (value.item(), value.dtype)


class _RemoteGraph:
    """One `map` call's graph, which lives in the workers for as long as `token` lives here."""

    def __init__(self, dispatcher: Dispatcher, lock: AbstractContextManager, call: Call, leaves: Sequence[Any]) -> None:
        self._dispatcher = dispatcher
        self._lock = lock
        self._number = call.number
        self.places = [index for index, leaf in enumerate(leaves) if needs_gradient(leaf)]
        self.token: Tensor | None = torch.empty(0, device="cpu")
        self._holders = dispatcher.workers[: len(call.chunks)]
        started = time.monotonic()
        try:
            self.messages = dispatcher.spread(PoolService.forward, call, "input")
        except WorkerError:
            dispatcher.forget(call.number, self._holders, urgent=True)
            raise
        if call.grad_enabled:
            large = time.monotonic() - started > _SMALL_GRAPH_SECONDS
            weakref.finalize(self.token, dispatcher.forget, call.number, self._holders, large).atexit = False

    def outputs(self) -> list[Tensor]:
        return [tensor for message in self.messages for tensor in message.copy_tensors()]

    def backward(self, output_gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        outputs = [(chunk, index) for chunk, message in enumerate(self.messages) for index in range(len(message.kinds))]
        by_chunk: dict[int, dict[int, Tensor]] = {}
        for (chunk, index), gradient in zip(outputs, output_gradients, strict=True):
            if gradient is not None and self.messages[chunk].kinds[index][0]:
                by_chunk.setdefault(chunk, {})[index] = gradient
        with self._lock:
            gradients = self._dispatcher.backward(self._number, self._holders, by_chunk)
        return [gradients.get(index) for index in self.places]


class _Mapped(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: _RemoteGraph, *leaves: Tensor) -> tuple[Tensor, ...]:
        outputs = graph.outputs()
        tracked = [kind[0] for message in graph.messages for kind in message.kinds]
        context.mark_non_differentiable(
            *[output for output, needed in zip(outputs, tracked, strict=True) if not needed]
        )
        context.set_materialize_grads(False)
        # Autograd frees the token with the graph, and refuses leaves that an optimizer has changed since.
        context.save_for_backward(graph.token, *leaves)
        context.graph = graph
        graph.token = None
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise RuntimeError("pool.map has no double backward. Drop create_graph=True, or use a plain loop here.")
        context.saved_tensors  # noqa: B018  # reading them runs autograd's checks
        return None, *context.graph.backward(gradients)
