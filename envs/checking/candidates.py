"""A user's own version of a task's function, in CUDA or PTX, as a body on the task's words."""

from ...grammar import Body
from ...runtime.toolchain import ToolError
from ..tasks.signatures import Parameter, places
from ..tasks.sources.importing import Source
from ..tasks.sources.wrapping import cuda_body
from ..tasks.task import Origin, Task
from ..tasks.types import TaskError
from .comparison import WrongResult
from .verdict import Verdict
from .verifier import Verifier


def _bytes(parameter: Parameter, side: str) -> set[int]:
    return {x.offset + at for x in getattr(parameter, side) for at in range(x.size)}


def _compiled(task: Task, source: Source, arch: int) -> Origin:
    """It gets the reference's `-I` and `-D`. If need be, it follows the reference's source."""
    include, define = task.origin.settings if task.origin else ((), ())
    try:
        return source.compiled(include, define, (), arch)
    except TaskError as error:
        if source.is_ptx or not (task.origin and task.baseline and "cannot compile" in str(error)):
            raise
        try:
            return source.compiled(include, define, (), arch, after=task.baseline)
        except TaskError:
            raise error from None


def candidate_body(task: Task, name: str, arch: int) -> tuple[Body, list[str]]:
    """Also gives what was assumed of it. Raises `TaskError` if it cannot be used.

    Raises `WrongResult` if it reads or writes other memory than the reference does.
    """
    own = _compiled(task, Source.read(name), arch)
    reference = task.origin.signature if task.origin else ()
    roles = [[x.role for x in signature] for signature in (own.signature, reference)]
    if own.unit and task.origin and task.origin.unit and roles[0] == roles[1]:
        return _with_the_same_slots(own, reference, arch), list(own.notes)
    counts = [len(places(own.signature, side)) for side in (True, False)]
    if counts != [len(task.inputs), len(task.outputs)]:
        raise TaskError(
            f"{own.function} takes {counts[0]} words and gives {counts[1]}, but {task.name} takes "
            f"{len(task.inputs)} and gives {len(task.outputs)}"
        )
    return own.body, list(own.notes)


def check_function(
    verifier: Verifier, name: str, exhaustive: bool = False
) -> tuple[Verdict, list[str]]:
    """The verdict on `file.cu:function`, and what was assumed of it."""
    try:
        body, notes = candidate_body(verifier.task, name, verifier.device.arch)
    except WrongResult as wrong:
        return wrong.verdict, []
    return verifier.check(body, exhaustive=exhaustive), notes


def _with_the_same_slots(own: Origin, reference: tuple[Parameter, ...], arch: int) -> Body:
    first, signature = int(reference[0].role != "result"), []
    for number, (ours, theirs) in enumerate(zip(own.signature, reference, strict=True), first):
        where = f"parameter {number}" if number else "the result"
        if ours.role in ("value", "result") and ours.size != theirs.size:
            raise TaskError(
                f"{where} of {own.function} is {ours.cuda}, and the reference's {theirs.cuda}"
            )
        if more := _bytes(ours, "outputs") - _bytes(theirs, "outputs"):
            raise WrongResult(
                f"it can write byte {min(more)} of {where}, which the reference never does"
            )
        if more := _bytes(theirs, "outputs") - _bytes(theirs, "inputs") - _bytes(ours, "outputs"):
            raise WrongResult(f"it leaves byte {min(more)} of {where} unwritten")
        if more := _bytes(ours, "inputs") - _bytes(theirs, "inputs"):
            raise WrongResult(
                f"the old value of byte {min(more)} of {where} matters to it, and not to the "
                "reference"
            )
        signature.append(theirs._replace(cuda=ours.cuda, size=max(ours.size, theirs.size)))
    try:
        return cuda_body(own.unit, own.function, signature, arch, own.options)
    except ToolError as error:
        raise TaskError(f"cannot compile a call of {own.function}: {error}") from None
