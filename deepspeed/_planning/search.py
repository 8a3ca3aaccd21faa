"""Chooses a mesh for each stage and offload, one of those to recommend, and the changes that would make a job fit."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from deepspeed._parallel.sequence.architectures import check_config
from deepspeed._parallel.tensor.rules import CannotSplit

from .estimates import FORMS, Choice, Form
from .job import Job
from .models import PlanError, cause, set_checkpointing
from .peak import CHOICES, Needs, Planner
from .splitting import expert_counts, split_experts, split_tensors
from .trace import assume, trace

_WORTH_IT = 0.95  # What is more complex must take less than this share of the time of what is simpler.
_MOST_REMEDIES = 4
_MOST_NODES = 64  # Times the job's own.


class Limits(NamedTuple):
    """The bytes that may be used of a GPU and of a node's host, and whether there is a disk to offload to."""

    gpu: int
    host: int | None
    has_nvme: bool


class Row(NamedTuple):
    """One way to run a job, and what keeps it from fitting."""

    planner: Planner
    choice: Choice
    needs: Needs
    seconds: float
    obstacles: list[str]

    @property
    def pace(self) -> float:
        """Tokens a second on each GPU."""
        job = self.planner.job
        return job.tokens / self.seconds / job.cluster.gpus


class Change(NamedTuple):
    """Options for the command, the job that they make of another, and whether they give it a disk."""

    options: str
    apply: Callable[[Job], Job]
    adds_nvme: bool = False


class Remedy(NamedTuple):
    """The options that differ from the user's, and what would be recommended with them."""

    options: str
    row: Row
    changes: int = 1


def forms_for(precision: str) -> dict[str, Form]:
    """The forms of the optimizer's state that a precision has, by name."""
    names = {"bf16": FORMS, "fp16": ("fp32", "masters", "8bit"), "fp32": ("fp32", "8bit")}[precision]
    return {name: FORMS[name] for name in names}


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if not number % size]


def _simplest_fast(rows: Sequence[Row]) -> Row:
    fastest = min(row.seconds for row in rows)
    return next(row for row in rows if _WORTH_IT * row.seconds <= fastest)


class Search:
    """`model` is whole, on the meta device. With `activation_memory`, it is not traced."""

    def __init__(self, model: Any, limits: Limits, activation_memory: int | None) -> None:
        self._model = model
        self._limits = limits
        self._activation_memory = activation_memory
        self._planners: dict[Job, Planner] = {}
        self._traced: dict[Job, tuple] = {}

    def planner(self, job: Job) -> Planner:
        """Raises PlanError if the model cannot run so."""
        job = dataclasses.replace(job, form=Form())
        if job not in self._planners:
            alone = dataclasses.replace(job, accumulation=1, cluster=dataclasses.replace(job.cluster, nodes=1))
            if alone not in self._traced:
                self._traced[alone] = self._trace(job)
            model, traced, experts = self._traced[alone]
            self._planners[job] = Planner(model, traced, job, experts)
        return self._planners[job]

    def _trace(self, job: Job) -> tuple:
        model = self._model
        traces = self._activation_memory is None
        if job.tensor > 1 or job.expert > 1 or (job.checkpointing and traces):
            model = copy.deepcopy(model)
        try:
            if job.tensor > 1:
                split_tensors(model, job.tensor)
            if job.sequence > 1:
                _check_sequence(model.config, job)
        except (CannotSplit, NotImplementedError) as error:
            raise PlanError(str(error)) from error
        experts = split_experts(model, job.expert) if job.expert > 1 else set()
        if self._activation_memory is not None:
            return model, assume(model, job, self._activation_memory), experts
        if job.checkpointing:
            set_checkpointing(model)
        try:
            return model, trace(model, job), experts
        except Exception as error:
            raise PlanError(
                f"{type(model).__name__} does not run on the meta device ({cause(error)}). "
                "Give the activations of one micro-batch with --activation_memory"
            ) from error

    def _meshes(self, job: Job, choice: Choice) -> Iterator[tuple[Planner, Choice]]:
        """Those that need no change to the program, the simplest first. Experts exchange tokens within a node."""
        per_node = job.cluster.gpus_per_node // job.tensor
        shard_sizes = [0]
        if choice.stage:
            shard_sizes += [per_node * nodes for nodes in reversed(_divisors(job.cluster.nodes)[:-1])]
            choice = dataclasses.replace(choice, form=job.form)
        counts = expert_counts(self._model) if job.tensor == 1 and self._activation_memory is None else ()
        sizes = [size for size in _divisors(per_node) if counts and not any(count % size for count in counts)]
        for expert in sorted({1, *sizes[-1:]}):
            planner = self.planner(dataclasses.replace(job, expert=expert))
            for size in shard_sizes:
                yield planner, dataclasses.replace(choice, shard_size=size)

    def _row(self, planner: Planner, choice: Choice, limits: Limits) -> Row:
        needs = planner.needs(choice)
        obstacles = ["GPU"] if needs.gpu > limits.gpu else []
        if limits.host is not None and needs.host > limits.host:
            obstacles.append("host")
        if not obstacles and choice.optimizer == "nvme" and not limits.has_nvme:
            obstacles.append("needs --nvme_path")
        return Row(planner, choice, needs, planner.seconds(choice), obstacles)

    def table(self, job: Job) -> list[Row]:
        """For each stage and offload, the best mesh that fits, or else the one that needs least of a GPU."""
        rows = []
        for choice in CHOICES:
            meshes = [self._row(*mesh, self._limits) for mesh in self._meshes(job, choice)]
            fitting = [row for row in meshes if not row.obstacles]
            rows.append(_simplest_fast(fitting) if fitting else min(meshes, key=lambda row: row.needs.gpu))
        return rows

    def _best(self, job: Job, limits: Limits) -> Row | None:
        """What `recommend` would say of the table. It replays only what may fit."""
        rows = []
        for choice in CHOICES:
            meshes = self._meshes(job, choice)
            hopeful = [(p, each) for p, each in meshes if p.states(each).device + p.trace.peak <= limits.gpu]
            if fitting := [row for row in (self._row(*mesh, limits) for mesh in hopeful) if not row.obstacles]:
                rows.append(_simplest_fast(fitting))
                if _settles_it(rows[0]):
                    break
        return recommend(rows)

    def remedies(self, job: Job, present: Row | None) -> list[Remedy]:
        """The fastest few sets of changes with which the job fits and beats `present`, and the smallest such set.

        A set is left out unless it is clearly faster than every part of it. The batch of an update stays the same.
        """
        axes = [self._recomputations(job), self._micro_batches(job), self._forms(job)]
        if not self._limits.has_nvme and present is None:
            axes.append([Change("--nvme_path FOLDER", lambda job: job, adds_nvme=True)])
        sets = itertools.product(*([None, *axis] for axis in axes))
        found = self._try(job, present, [tuple(filter(None, changes)) for changes in sets])
        if not found and present is None and self._activation_memory is None:
            # Splitting the layers changes the program most, so it is tried last, with the leanest activations.
            leanest = [*axes[0][: not job.checkpointing], *axes[1][-1:]]
            sets = itertools.product(self._splits(job), *([None, *axis] for axis in axes[2:]))
            found = self._try(job, present, [(*leanest, *filter(None, changes)) for changes in sets])
        found.sort(key=lambda remedy: -remedy.row.pace)
        fewest = min(found, key=lambda remedy: remedy.changes, default=None)
        return [each for place, each in enumerate(found) if place < _MOST_REMEDIES or each is fewest]

    def _try(self, job: Job, present: Row | None, sets: list[tuple[Change, ...]]) -> list[Remedy]:
        paces: dict[frozenset[Change], float] = {frozenset(): present.pace if present else 0.0}
        found = []
        for changes in sorted(filter(None, sets), key=len):
            changed = job
            for change in changes:
                changed = change.apply(changed)
            has_nvme = self._limits.has_nvme or any(change.adds_nvme for change in changes)
            try:
                row = self._best(changed, self._limits._replace(has_nvme=has_nvme))
            except PlanError:  # This model cannot be changed so.
                continue
            # Of two changes of one kind, the milder comes first, and counts as a part of the other.
            kinds = {change.options.split()[0] for change in changes}
            parts = [pace for done, pace in paces.items() if {each.options.split()[0] for each in done} <= kinds]
            if row and _WORTH_IT * row.pace > max(parts):
                paces[frozenset(changes)] = row.pace
                found.append(Remedy(" ".join(_options(changes, job, changed)), row, len(changes)))
        return found

    def more_nodes(self, job: Job, present: Row | None) -> Remedy | None:
        """The first doubling of the nodes with which the job fits, and does so without offload if it fits already."""
        nodes = job.cluster.nodes
        while (nodes := 2 * nodes) <= _MOST_NODES * job.cluster.nodes:
            row = self._best(
                dataclasses.replace(job, cluster=dataclasses.replace(job.cluster, nodes=nodes)), self._limits
            )
            if row and (present is None or row.choice.optimizer == "none"):
                return Remedy(f"--num_nodes {nodes}", row)
        return None

    def _recomputations(self, job: Job) -> list[Change]:
        if self._activation_memory is not None or job.offloads_activations:
            return []
        if job.checkpointing:
            return [Change("--offload_activations", _setting(offloads_activations=True))]
        both = _setting(checkpointing=True, offloads_activations=True)
        return [
            Change("--gradient_checkpointing", _setting(checkpointing=True)),
            Change("--gradient_checkpointing --offload_activations", both),
        ]

    def _micro_batches(self, job: Job) -> list[Change]:
        """The next smaller one, one in the middle, and 1."""
        if self._activation_memory is not None:
            return []
        sizes = _divisors(job.micro_batch)[:-1]
        sizes = sorted({*sizes[-1:], *sizes[len(sizes) // 2 :][:1], *sizes[:1]}, reverse=True)
        batch = job.micro_batch * job.accumulation
        return [Change(f"--micro_batch {n}", _setting(micro_batch=n, accumulation=batch // n)) for n in sizes]

    def _forms(self, job: Job) -> list[Change]:
        forms = forms_for(job.precision)
        leaner = list(forms)[list(forms.values()).index(job.form) + 1 :]
        return [Change(f"--optimizer_state {name}", _setting(form=forms[name])) for name in leaner]

    def _splits(self, job: Job) -> list[Change]:
        def splitting(axis: str, size: int) -> Change:
            def apply(job: Job) -> Job:
                return _setting(**{axis: size}, accumulation=job.accumulation * size)(job)

            return Change(f"--{axis}_parallel {size}", apply)

        sizes = _divisors(job.cluster.gpus_per_node)[1:] if job.tensor == job.sequence == 1 else []
        return [splitting(axis, size) for axis in ("sequence", "tensor") for size in sizes]


def _setting(**values: Any) -> Callable[[Job], Job]:
    return lambda job: dataclasses.replace(job, **values)


def _options(changes: Sequence[Change], before: Job, after: Job) -> Iterator[str]:
    yield from (change.options for change in changes)
    if after.accumulation != before.accumulation:
        yield f"--gradient_accumulation_steps {after.accumulation}"


def _check_sequence(config: Any, job: Job) -> None:
    text = config.get_text_config()
    if config.is_encoder_decoder or config._attn_implementation == "eager":
        raise PlanError("sequence parallelism needs a fused attention kernel, and a model that is no encoder-decoder")
    if getattr(text, "num_attention_heads", 0) < job.sequence * job.tensor:
        raise PlanError(f"the model has too few attention heads for {job.sequence * job.tensor} ranks")
    check_config(text)


def _settles_it(first: Row) -> bool:
    job = first.planner.job
    return job.cluster.nodes == 1 and job.expert == 1


def recommend(rows: Sequence[Row]) -> Row | None:
    """The first row that fits. With several nodes or divided experts, a later one may be clearly faster."""
    fitting = [row for row in rows if not row.obstacles]
    if not fitting:
        return None
    return fitting[0] if _settles_it(fitting[0]) else _simplest_fast(fitting)
