"""Puts a run together, and takes it apart again however it ends."""

import time
from contextlib import ExitStack, closing
from dataclasses import asdict, fields
from typing import Any

import torch

from hogwild.modes import WORKER_MODULES, averaging, cluster
from hogwild.modes.learner import Rules, Task
from hogwild.parts import checkpoint
from hogwild.parts.bindings import set_attributes
from hogwild.parts.board import Board
from hogwild.parts.data import Numbered, source_of
from hogwild.parts.ledger import Ledger
from hogwild.parts.losses import loss_of
from hogwild.parts.progress import Display
from hogwild.records import Result
from hogwild.run import models, resuming, seating
from hogwild.run.journal import Journal
from hogwild.run.options import Options
from hogwild.run.scoring import Scorer
from hogwild.run.supervisor import INTERRUPT_GRACE_SECONDS, Supervisor
from hogwild.run.team import Team
from hogwild.runtime import memory, randomness
from hogwild.runtime.crew import Crew
from hogwild.runtime.interrupts import Interrupts
from hogwild.runtime.pickling import Heap, blaming


class Training:
    def __init__(self, model: Any, data: Any, loss: Any, options: Options) -> None:
        if not callable(model):
            raise TypeError(f"`model` must be an nn.Module or a function that builds one, not {type(model).__name__}.")
        if options.mode == "sync" and cluster.is_launched():
            raise ValueError(
                "mode='sync' works on one node only. Under torchrun use mode='shared', or DistributedDataParallel."
            )
        self._template, self._options = model, options
        self._source = source_of(data, options.batch_size, options.shuffle, options.collate)
        self._loss = loss_of(loss)
        self._arguments = {"model": model, "data": data, "loss": loss}
        self._arguments |= {name: getattr(options, name) for name in ("optimizer", "collate", "schedule", "evaluate")}
        self._interrupts = Interrupts()
        self.started = False
        """Whether the run got past its checks, so that an error is not one of usage."""
        self._team: Any = None
        self._interrupted_at: float | None = None
        self.crew = Crew(options.threads, WORKER_MODULES, self._interrupts.check)

    def run(self) -> Result:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(self.crew)
            if self._options.workers != 0:
                self.crew.warm_up()
            self._nodes = stack.enter_context(cluster.joined())
            saved = self._open_folder(stack)
            tasks = self._build(saved)
            if self._seating.processes and self._options.mode != "sync":
                self.crew.warm_up(*models.kernel_modules(tasks[0].model, self._options))
            # From here on a signal waits its turn: it must not cut short the moving of weights.
            stack.enter_context(self._interrupts)
            self._limit_own_threads(stack)
            stack.enter_context(models.lent(self._model, tasks, self._options.device, self._seating.processes > 0))
            stack.callback(self._end_children)  # first, or they would write to memory that is being moved back
            self._supervisor = self._start(tasks, saved, stack)
            self.started, saved = True, None
            try:
                stopped = self._supervisor.run()
            finally:
                set_attributes(self._model, self._supervisor.attributes(), self._options.device)
            if self._team.dispatcher:
                self._team.dispatcher.close()
            self.crew.close()
            journal = self._journal
            journal.history = self._nodes.from_leader(journal.history)
            result = Result(
                self._model,
                journal.steps,
                journal.samples,
                self._supervisor.seconds,
                journal.history,
                stopped,
            )
            journal.summarize(result, self._seating.all_processes)
        return result

    def pids(self) -> list[int]:
        """The children that run now."""
        dispatcher = getattr(self._team, "dispatcher", None)
        return self.crew.pids() + (dispatcher.crew.pids() if dispatcher else [])

    def _open_folder(self, stack: ExitStack) -> dict[str, Any] | None:
        """Returns the checkpoint to resume from. Only the leader reads and writes; it tells the others."""
        options, leads = self._options, self._nodes.rank == 0
        self._display = Display(options.progress and leads)
        self._folder, saved = None, None
        if options.run_dir is not None and leads:
            self._folder = stack.enter_context(closing(checkpoint.RunFolder(options.run_dir, options.resume)))
            saved = self._folder.read_checkpoint() if options.resume else None
            if options.resume and not saved:
                self._display.note(f"{options.run_dir} holds no checkpoint yet, so the run starts from the beginning.")
        told = self._nodes.from_leader(saved and {**saved, "model": None})
        return saved if leads else told

    def _build(self, saved: dict[str, Any] | None) -> list[Task]:
        options, nodes = self._options, self._nodes
        self._setup = {"mode": options.mode, "data": self._source.describe()}
        for name, value in [*self._setup.items(), ("members", options.members), ("seed", options.seed)]:
            resuming.refuse_change(saved, name, value, options.run_dir)
        plans = nodes.gather((self._setup, options.epochs, options.steps, options.members))
        if any(plan != plans[0] for plan in plans):
            raise ValueError(
                f"every node must pass the same data, mode, epochs, steps and members, but they have {plans}."
            )
        seed = saved["seed"] if saved else randomness.draw_seed() if options.seed is None else options.seed
        self._seed = nodes.from_leader(seed)
        self._seating = seating.seat(options, nodes, saved["setup"]["members"] if saved else None)
        count = len(self._seating.teams)
        self._model, tasks = models.build(self._template, self._source, self._loss, options, self._seed, count)
        if saved and self._folder:
            checkpoint.load_weights(self._model, saved["model"], self._folder.path / checkpoint.CHECKPOINT)
        if nodes.count > 1:
            outlines = nodes.gather([(name, each.shape, each.dtype) for name, each in self._model.named_parameters()])
            if any(outline != outlines[0] for outline in outlines):
                raise ValueError(
                    "every node must build the same model, but their parameters differ in name, shape or type."
                )
            averaging.copy_from(nodes, 0, self._model)
        return tasks

    def _start(self, tasks: list[Task], saved: dict[str, Any] | None, stack: ExitStack) -> Supervisor:
        options, plan, source = self._options, self._seating, self._source
        self.board = Board(memory.Segment.create(Board.size(len(plan.owners))))
        length = source.length if isinstance(source, Numbered) else None
        self._ledgers = [Ledger(self.board, team, length, options.epochs, options.steps) for team in plan.teams]
        for ledger, state in zip(self._ledgers, saved["ledgers"] if saved else [], strict=False):
            ledger.restore(state)
        rules = Rules(**{field.name: getattr(options, field.name) for field in fields(Rules)} | {"seed": self._seed})
        self._team, scorer, heap = Team(self.crew, self.board, plan, options, rules), None, Heap()
        with blaming(self._arguments if plan.processes else {}):
            self._team.start(tasks, heap, self._check_patiently)
            if options.evaluate and self._nodes.rank == 0:
                scorer = Scorer(self._model, options, self._seed, max(1, plan.processes) * options.threads)
                scorer.start(self.crew, heap, inline=not plan.processes)
        self._prepare_learners(saved)
        self._journal = stack.enter_context(
            closing(Journal(options, self.board, self._ledgers, self._folder, self._display))
        )
        self._journal.open(saved)
        parts = (self._team, self._journal, scorer, self._merger(tasks), self._interrupts, self._save)
        return Supervisor(
            options, self._nodes, plan, self.board, self._ledgers, *parts, saved["seconds"] if saved else 0.0
        )

    def _prepare_learners(self, saved: dict[str, Any] | None) -> None:
        options, team = self._options, self._team
        optimizers, layout = team.sit() or (None, {})
        resuming.refuse_change(saved, "optimizer", optimizers, options.run_dir)
        self._setup |= {"optimizer": optimizers, "members": len(self._ledgers)}  # type: ignore[dict-item]
        if options.mode == "shared":
            writers, before = len(self._seating.workers), saved["shared_state"] if saved else {}
            team.shared_state = resuming.allocate_shared_state(layout, writers, options.device, before)
        if saved:
            team.states = resuming.learner_states(saved, self._seating)
        team.prepare()

    def _merger(self, tasks: list[Task]) -> averaging.Averager | averaging.Gatherer | None:
        if self._nodes.count == 1:
            return None
        if self._options.mode == "independent":
            return averaging.Gatherer(self._nodes, [task.model for task in tasks], self._seating.owners)
        return averaging.Averager(self._nodes, self._model)

    def _save(self, last: bool) -> None:
        """Call it while the workers rest."""
        if self._folder is None:
            return
        extra_state = {
            name: value for name, value in self._supervisor.attributes().items() if name.endswith("._extra_state")
        }
        set_attributes(self._model, extra_state, self._options.device)
        content = {
            "setup": self._setup,
            "seed": self._seed,
            "model": checkpoint.weights_of(self._model),
            "ledgers": [ledger.state() for ledger in self._ledgers],
            "learners": [self._team.states.get(slot) for slot in range(len(self._seating.owners))],
            "shared_state": resuming.saved_form(self._team.shared_state),
            "seconds": self._supervisor.seconds,
            "history": [asdict(evaluation) for evaluation in self._journal.history],
            "metrics_bytes": self._journal.log_size,
        }
        try:
            self._folder.write_checkpoint(content)
        except TypeError:  # state that no checkpoint can hold; the weights at least are kept
            self._folder.write_model(self._model)
            raise
        if last:
            self._folder.write_model(self._model)

    def _limit_own_threads(self, stack: ExitStack) -> None:
        """The caller's idle threads would spin on the workers' cores after each of its tensor operations."""
        if (before := torch.get_num_threads()) != self._options.threads:
            stack.callback(torch.set_num_threads, before)
            torch.set_num_threads(self._options.threads)

    def _check_patiently(self) -> None:
        """In sync mode a signal lets the step end, unless that takes too long."""
        if self._interrupts.received:
            self._interrupted_at = self._interrupted_at or time.monotonic()
            if time.monotonic() - self._interrupted_at > INTERRUPT_GRACE_SECONDS:
                self._interrupts.check()

    def _end_children(self) -> None:
        team, self._team = self._team, None
        if team:
            team.close()
        self.crew.kill()
        vars(self).pop("_supervisor", None)  # it points back here; a cycle would keep the snapshot in memory
