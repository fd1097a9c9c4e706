"""Nodes on hosts of their own: speed and accuracy against the network's delay, and what each fault leads to."""

import collections
import json
import tempfile
import time
from pathlib import Path

from benchmarks import hosts_job, network, nodes, soak_job
from benchmarks.measuring import fresh, heading, row
from benchmarks.soak import trained_samples, wait_until

FAULTS = ("a link that is cut for 3 s", "a cut link", "a killed node", "a frozen node")
PATIENCE = 120


def _start(hosts, count, folder, *arguments):
    logs = [folder / f"host-{rank}.log" for rank in range(count)]
    return [
        hosts.torchrun(rank, *arguments, output=hosts.enter_context(log.open("w"))) for rank, log in enumerate(logs)
    ], logs


def mnist(data, count, delay, workers):
    call = ["-m", "benchmarks.call", nodes.__name__, "with_hogwild", json.dumps([str(data), workers, False, 0])]
    with tempfile.TemporaryDirectory() as folder, network.Network(count, delay) as hosts:
        launchers, logs = _start(hosts, count, Path(folder), *call)
        if any(each.wait(10 * PATIENCE) for each in launchers):
            raise RuntimeError("".join(map(Path.read_text, logs)))
        return json.loads(next(line for line in logs[0].read_text().splitlines() if line.startswith("{")))


def survive(fault, folder):
    """The seconds until the first host names the fault, if it does, and how often each sample was trained."""
    job = ["-m", "hogwild", "train", hosts_job.__file__, "--notes", folder, "--run-dir", folder / "run", "--resume"]
    with network.Network(2) as hosts:
        launchers, logs = _start(hosts, 2, folder, "--max-restarts", 3, *job)
        assert wait_until(lambda: len(trained_samples(folder)) > soak_job.SAMPLES / 2, PATIENCE), logs[0].read_text()
        node = next(each for each in hosts.processes(1) if each.ppid() == launchers[1].pid)
        hosts.cut(1) if "link" in fault else node.kill() if "killed" in fault else node.suspend()
        earlier, notes = trained_samples(folder), set(folder.glob("worker-*"))
        struck, limit = time.monotonic(), 3 if "3 s" in fault else PATIENCE
        seconds = wait_until(lambda: "lost contact" in logs[0].read_text(), limit) and time.monotonic() - struck
        hosts.mend(1)
        if "frozen" in fault:
            node.resume()
        assert wait_until(lambda: None not in [each.poll() for each in launchers], PATIENCE), logs[0].read_text()
        assert [each.returncode for each in launchers] == [0, 0], "".join(map(Path.read_text, logs))
        assert wait_until(lambda: not (hosts.processes(0) or hosts.processes(1)), 5)
    # What the workers trained between the fault and their restart was never saved, so it does not count.
    counts = collections.Counter(earlier + trained_samples(folder, notes) if seconds else trained_samples(folder))
    return seconds or None, [counts[sample] for sample in range(soak_job.SAMPLES)]


def accuracies(data):
    heading("hosts", "delay, ms", "accuracy by default", "with `workers=1` on each")
    row(1, "", f"{fresh(nodes.with_hogwild, data, None, False, 0)['accuracy']:.1%}", "")
    for count, delay in ((4, 2), (4, 20)):
        row(count, delay, *(f"{mnist(data, count, delay, workers)['accuracy']:.1%}" for workers in (None, 1)))


def run(data, repeats):
    """One run each."""
    if not network.is_possible():
        print("Network namespaces cannot be made here, which needs root and iproute2.")
        return
    accuracies(data)
    heading("fault", f"error after, if silence counts from {hosts_job.SILENCE_SECONDS:.0f} s", "samples skipped")
    for fault in FAULTS:
        with tempfile.TemporaryDirectory() as folder:
            seconds, counts = survive(fault, Path(folder))
        row(fault, f"{seconds:.1f} s" if seconds else "none", sum(each < soak_job.EPOCHS for each in counts))
