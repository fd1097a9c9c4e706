"""How a child's failure is told to the caller."""

import re
import signal
import traceback

_LONGEST_TRACEBACK = 20_000
_LIKELY_CAUSES: dict[str, str] = {
    "SIGKILL": "The system may have run out of memory: try fewer workers or a smaller batch.",
    "SIGSEGV": "Native code crashed, perhaps an extension or a stack overflow.",
    "SIGABRT": "Native code aborted; its own message should be above.",
    "SIGBUS": "A mapped file was cut short, or a DataLoader filled /dev/shm (Docker: raise --shm-size).",
    "SIGTERM": "Another program asked it to end.",
}
_CURES = {
    "that is not resizable": "A shared tensor cannot change its size. Run the model on one batch before training.",
    "on <module '__main__'": "An object of the script travels by name. Define it in a module that you import.",
    "module '__main__' has no": "An object of the script travels by name. Define it in a module that you import.",
}
_NOT_REGISTERED = re.compile(
    r"NameNotFound|NamespaceNotFound|VersionNotFound|[Rr]egist(er|r)|Unknown (model|activation)"
)
_REGISTER_AGAIN = (
    "A worker does not run your script, so what the script has registered with a library is missing there. "
    "Register it inside the function that uses it."
)


def describe_exception(error: BaseException) -> str:
    """A headline, then the traceback, with the middle of a huge one left out."""
    text = "".join(traceback.format_exception(error))
    if len(text) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    first_line = str(error).partition("\n")[0][:500]
    cure = "".join(f"\n{cure}" for symptom, cure in _CURES.items() if symptom in first_line)
    if _NOT_REGISTERED.search(f"{type(error).__name__} {first_line}"):
        cure += f"\n{_REGISTER_AGAIN}"
    return f"{type(error).__name__}: {first_line}{cure}\n\n{text}"


def describe_exit(exitcode: int | None) -> str:
    """What an exit code says about a child that left no traceback."""
    if exitcode is None:
        return "was lost with the process that starts workers, which was killed or could not import torch."
    if exitcode >= 0:
        return f"exited with code {exitcode} before its work was done. Look for a call of os._exit() or exit()."
    name = next((known.name for known in signal.Signals if known == -exitcode), f"signal {-exitcode}")
    return f"was killed by {name}. {_LIKELY_CAUSES.get(name, '')}".strip()
