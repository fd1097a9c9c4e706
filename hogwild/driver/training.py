"""Puts a run together, and takes it apart again however it ends."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import nn

from hogwild.checkpoint.folder import CHECKPOINT, RunFolder
from hogwild.checkpoint.format import Checkpoint, Setup, without_weights
from hogwild.checkpoint.record import Command, RunRecord, digest_of, with_text_as
from hogwild.checkpoint.weights import load_weights
from hogwild.config import TrainConfig
from hogwild.data.sources import IndexedSource, source_of
from hogwild.data.streams import PerWorkerSource
from hogwild.distributed import averaging, cluster
from hogwild.driver import resuming, warm_start
from hogwild.driver.clock import RunClock
from hogwild.driver.node_data import compare_data
from hogwild.driver.private_state import CallersCopy
from hogwild.driver.run import Run
from hogwild.driver.supervisor import Supervisor
from hogwild.driver.trials import refuse_copied_trials
from hogwild.driver.worker_group import WorkerGroup
from hogwild.evaluation.accuracy import ignoring_as
from hogwild.evaluation.best import BestWeights
from hogwild.evaluation.scheduler import EvalScheduler, Snapshot
from hogwild.model import sharing
from hogwild.model.losses import Supervised, loss_of
from hogwild.reporting.progress import Display
from hogwild.reporting.reporter import Reporter
from hogwild.results import Evaluation, Result
from hogwild.runtime import cuda, memory, randomness
from hogwild.runtime.process.interrupts import Interrupts
from hogwild.runtime.process.limits import refuse_many_workers
from hogwild.runtime.process.manager import ProcessManager
from hogwild.runtime.process.threads import torch_threads
from hogwild.runtime.serialization.payload import CopyOnWriteArena, naming_unpicklable
from hogwild.scheduling.active import ActiveWorkers
from hogwild.scheduling.counters import SharedCounters
from hogwild.scheduling.findings import OneWriter
from hogwild.scheduling.placement import PlacementPlan
from hogwild.scheduling.scheduler import BatchScheduler, RunProgress
from hogwild.scheduling.shares import Shares
from hogwild.speedups.build import modules_to_preload
from hogwild.strategies import member_options, strategy_for
from hogwild.strategies.base import Supervision
from hogwild.worker import WORKER_MODULES
from hogwild.worker.service import OptimizerOutline
from hogwild.worker.task import Task, WorkerConfig


class Training:
    def __init__(self, model: Any, data: Any, loss: Any, config: TrainConfig) -> None:
        self._strategy = strategy_for(config)
        self._strategy.check_model(model)
        if loss is None and config.step is None:
            raise TypeError("`loss` is missing. Pass a loss module, a function loss(model, batch), or your own `step`.")
        if loss is not None and config.step is not None:
            raise TypeError("pass either `loss` or your own `step`, and not both.")
        config.evaluate = ignoring_as(config.evaluate, loss)
        self._template = model
        self._config = config
        self._settings = with_text_as(digest_of, config.settings)
        self._source = source_of(
            data, config.batch_size, config.shuffle, config.collate, config.drop_last, config.given
        )
        config.choose_eval_points(has_epochs=not isinstance(self._source, PerWorkerSource))
        self._data = self._strategy.describe(self._source)
        self._loss = config.step or loss_of(loss)
        self._arguments = {"model": model, "data": data, "loss": loss}
        functions = ("step", "optimizer", "collate", "schedule", "scheduler", "evaluate")
        self._arguments |= {name: getattr(config, name) for name in functions}
        refuse_copied_trials(self._arguments, config)
        member_options.check(config, self._source, self._arguments | {"callback": config.callback})
        self.command: Command | None = None
        """How the command line started it, for `run.json`."""
        self.checksum: int | None = None
        """Of an estimator's data and parameters, which a run that resumes must have too."""
        self.model: nn.Module | None = None
        """The one that is trained, once it is built."""
        self.history: list[Evaluation] = []
        self._interrupts = Interrupts()
        self._started_again = False
        self._supervisor: Supervisor | None = None
        self._manager = ProcessManager(config.threads, WORKER_MODULES, self._interrupts.check)
        self.counters: SharedCounters | None = None
        """None until the run has got past its checks, so an error before then is one of usage."""

    def run(self) -> Result:
        with ExitStack() as stack:
            called = time.monotonic()
            run = self._start(stack)
            start_up = time.monotonic() - called
            self.counters = run.progress.counters
            supervisor = self._supervisor = Supervisor(run, self._interrupts)
            try:
                stopped = supervisor.run()
            finally:
                self._supervisor = None
            self._strategy.close(gently=True)
            self._manager.close()
            result = run.result(stopped)
            avoidable = self._started_again and not self._config.keep_warm and 2 * start_up > time.monotonic() - called
            run.summarize(result, start_up if avoidable else None)
        run.raise_if_diverged(result)
        return result

    def pids(self) -> list[int]:
        """The children that run now."""
        return self._manager.pids() + self._strategy.pids()

    def _start(self, stack: ExitStack) -> Run:
        """A run whose workers are ready to train."""
        config = self._config
        strategy = self._strategy
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(_without_cached_casts())
        arena = CopyOnWriteArena()
        stack.callback(arena.on_gpu.clear)  # after the children have ended
        stack.enter_context(self._manager)
        if config.workers != 0:
            server = self._manager.warm_up()
            self._started_again = server.follows_another and server.users == 1 and not server.keep_warm
            server.keep_warm |= config.keep_warm
        stack.enter_context(cuda.current_device(config.device))
        nodes = stack.enter_context(cluster.joined())
        display = Display(config.progress and nodes.rank == 0)
        warm_start.refuse_same_folder(config)
        folder, saved = self._open_folder(nodes, display, stack)
        earlier = None if saved else warm_start.read(config, nodes)
        seed = self._agree_on_seed(nodes, saved)
        start = saved or earlier
        count = strategy.count_models(nodes, start["setup"]["members"] if start else None)
        model, tasks = strategy.build(self._template, self._source, self._loss, seed, count)
        self.model = model
        plan = strategy.place(nodes, tasks)
        refuse_many_workers(1 if plan.is_measured else plan.processes)
        if nodes.count > 1:
            compare_data(self._source, nodes, plan, strategy.shares_updates)
        functions = {"loss": self._loss, "optimizer": config.optimizer, "scheduler": config.scheduler}
        callers_copy = CallersCopy(model, strategy.models_in(model), functions, plan)
        if saved and folder:
            load_weights(model, saved["model"], folder.file(CHECKPOINT))
        if saved:
            callers_copy.update(resuming.learner_states(saved, plan))
        computed_order = strategy.choose_order(tasks, plan, saved["setup"] if saved else None)
        if earlier:
            earlier = warm_start.load(earlier, model, strategy.models_in(model), config, nodes)
        if folder:
            folder.refuse_foreign_best(model, has_checkpoint=bool(saved))
        table = sharing.large_dense_table(tasks[0].model)
        if table:
            display.note(
                f"Every step updates all rows of `{table}`. With sparse=True it would cost only the rows of its batch, "
                "which hogwild.optim can update."
            )
        averaging.copy_from_leader(nodes, model)
        self._share(model, tasks, plan, stack)

        progress = self._count_from(saved, plan, tasks)
        workers = WorkerGroup(self._manager, progress.counters, plan, config.restarts)
        evaluations = None
        cpus = nodes.cpus()
        with naming_unpicklable(self._arguments if plan.processes else {}):
            build_step = strategy.start(tasks, plan, Supervision(self._check_step, workers.may_replace))
            workers.start(tasks, WorkerConfig.of(config, seed, cpus, plan.processes), build_step, arena)
            if config.evaluates and nodes.rank == 0:
                evaluations = self._start_evaluations(model, functions, seed, plan, arena)
        optimizers = self._load_learners(workers, plan, saved or earlier, warm=earlier is not None)
        unscored = saved.get("unscored") if saved else None
        if unscored and evaluations and evaluations.evaluator:
            self._manager.wait([evaluations.evaluator])  # it is busy until it has started
        if folder:
            folder.write_record(RunRecord.of(config, seed, self.command, self._source.batching()))
        reporter = Reporter(config, progress, folder, display, saved, strategy.trains_ensemble)
        stack.enter_context(closing(reporter))
        self.history = reporter.history
        members = len(tasks) if strategy.trains_ensemble else None
        best = BestWeights(
            config, members, folder, saved.get("scores") if saved else None, reporter.history, callers_copy.initial
        )
        return Run(
            config=config,
            strategy=strategy,
            nodes=nodes,
            plan=plan,
            setup=Setup(
                mode=config.mode,
                data=self._data,
                optimizer=optimizers.description if optimizers else None,
                members=len(tasks),
                computed_order=computed_order,
                settings=self._settings,
                checksum=self.checksum,
            ),
            seed=seed,
            model=model,
            progress=progress,
            workers=workers,
            active=self._active_workers(plan, progress.counters, optimizers) if plan.is_measured else None,
            evaluations=evaluations,
            unscored=unscored,
            merger=strategy.merger(nodes, tasks, plan) if nodes.count > 1 else None,
            reporter=reporter,
            best=best,
            callers_copy=callers_copy,
            folder=folder,
            optimizer_has_modes=bool(optimizers and optimizers.with_modes),
            clock=RunClock(saved["seconds"] if saved else 0.0, config.seconds),
        )

    def _active_workers(
        self, plan: PlacementPlan, counters: SharedCounters, outline: OptimizerOutline | None
    ) -> ActiveWorkers:
        shares = None
        if not isinstance(self._source, IndexedSource):
            shares = Shares(plan.owners, counters, one_pass=not isinstance(self._source, PerWorkerSource))
        active = ActiveWorkers(plan.owners, counters, shares, self._config)
        for name in [*outline.with_modes, *outline.with_closures] if outline else ():
            active.note(OneWriter(0, f"{name} must be the only one that moves the weights"))
        return active

    def _start_evaluations(
        self, model: nn.Module, functions: dict[str, Any], seed: int, plan: PlacementPlan, arena: CopyOnWriteArena
    ) -> EvalScheduler:
        config = self._config
        snapshot = Snapshot(model, config, functions, seed, self._strategy.trains_ensemble) if config.evaluate else None
        evaluator = snapshot.start_evaluator(self._manager, arena, inline=not plan.processes) if snapshot else None
        seconds = None if isinstance(config.eval_every, str) else config.eval_every
        return EvalScheduler(snapshot, evaluator, seconds, max(1, plan.processes) * config.threads)

    def _open_folder(
        self, nodes: cluster.Nodes, display: Display, stack: ExitStack
    ) -> tuple[RunFolder | None, Checkpoint | None]:
        """The folder, and the checkpoint to resume from. Only the leader reads and writes; it tells the others."""
        config = self._config
        folder = None
        saved = None
        if config.run_dir is not None and nodes.rank == 0:
            folder = stack.enter_context(closing(RunFolder(config.run_dir, config.resume)))
            saved = folder.read_checkpoint() if config.resume else None
            if config.resume and not saved:
                display.note(f"{config.run_dir} holds no checkpoint yet, so the run starts from the beginning.")
        told = nodes.from_leader(without_weights(saved) if saved else None)
        return folder, saved or told

    def _agree_on_seed(self, nodes: cluster.Nodes, saved: Checkpoint | None) -> int:
        """Also refuses a call that differs from the checkpoint's, or from another node's."""
        config = self._config
        call: dict[str, object] = {"mode": config.mode, "data": self._data, "members": config.members}
        for name, value in [*call.items(), ("seed", config.seed)]:
            resuming.refuse_change(saved, name, value, config.run_dir)
        resuming.refuse_other_settings(saved, config.settings, config.run_dir)
        resuming.refuse_other_fit(saved, self.checksum, config.run_dir)
        call["settings"] = self._settings
        calls = nodes.gather(
            call
            | {
                name: str(getattr(config, name))
                for name in ("epochs", "steps", "eval_span", "patience", "scheduler_every")
            }
        )
        if any(call != calls[0] for call in calls):
            raise ValueError(
                "every node must pass the same data, mode, epochs, steps and members, and evaluate alike, "
                f"but they have {calls}."
            )
        return nodes.from_leader(
            saved["seed"] if saved else randomness.draw_seed() if config.seed is None else config.seed
        )

    def _share(self, model: nn.Module, tasks: list[Task], plan: PlacementPlan, stack: ExitStack) -> None:
        config = self._config
        if not plan.learners_in_caller:
            self._manager.warm_up(*modules_to_preload(config))
        # From here on a signal waits its turn: it must not cut short the moving of weights.
        stack.enter_context(self._interrupts)
        # The caller's idle threads would spin on the workers' cores after each of its tensor operations.
        stack.enter_context(torch_threads(config.threads))
        criteria = [task.loss.criterion for task in tasks if isinstance(task.loss, Supervised)]
        stack.enter_context(sharing.prepared(model, criteria, config.device, share=plan.processes > 0))
        # Children end first, or they would write to memory that is being moved back.
        stack.callback(self._manager.kill)
        stack.callback(self._strategy.close, gently=False)

    def _count_from(self, saved: Checkpoint | None, plan: PlacementPlan, tasks: list[Task]) -> RunProgress:
        config = self._config
        counters = SharedCounters(memory.Segment.create(SharedCounters.size(len(plan.owners))))
        lengths = [task.source.length if isinstance(task.source, IndexedSource) else None for task in tasks]
        schedulers = [
            BatchScheduler(counters, slots, length, config.epochs, config.steps)
            for slots, length in zip(plan.models, lengths, strict=True)
        ]
        for scheduler, state in zip(schedulers, saved["ledgers"] if saved else [], strict=False):
            scheduler.load_state_dict(state)
        return RunProgress(counters, schedulers)

    def _load_learners(
        self, workers: WorkerGroup, plan: PlacementPlan, saved: Checkpoint | None, warm: bool
    ) -> OptimizerOutline | None:
        config = self._config
        outline = workers.build()
        where = config.warm_start if warm else config.run_dir
        resuming.refuse_change(saved, "optimizer", outline and outline.description, where, warm)
        if outline and outline.with_modes and len(plan.owners) > len(plan.models) and not plan.is_measured:
            raise ValueError(
                f"{outline.with_modes[0]} has train() and eval(), which move the weights by state that only one worker "
                "has. Leave `workers` out, or use mode='sync' or mode='independent'."
            )
        shared_state = None
        if outline and self._strategy.shares_updates:
            before = resuming.state_to_share(saved, outline.shared_layout) if saved else {}
            unused = set(outline.frozen) - before.keys()
            layout = {name: entries for name, entries in outline.shared_layout.items() if name not in unused}
            shared_state = resuming.allocate_shared_state(layout, len(plan.workers), config.device, before)
        misfit = workers.load(resuming.learner_states(saved, plan) if saved else {}, shared_state)
        if misfit:
            raise ValueError(
                f"the run in {where} {resuming.cannot(warm)} with this `optimizer`: {misfit}. {resuming.CURE}"
            )
        return outline

    def _check_step(self) -> None:
        """Ends the caller's wait for a step that a strategy's own processes compute."""
        if self._supervisor:
            self._supervisor.monitor.check_step()
        else:
            self._interrupts.check()


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Inside the caller's `torch.autocast`, each weight would be cast once, and no step would see an update."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
