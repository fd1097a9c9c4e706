"""Two nodes under the real torchrun, on loopback."""

import collections

import pytest
import torch
from toys import REPOSITORY, Program, assert_same, mlp, train

from hogwild.runtime.process.cpus import available_cpus

pytestmark = pytest.mark.timeout(240)
CASES = "shared slow uneven stopped divided timed rows mixing independent"
CASES += " own_loop compiled sharded refused unfrozen own_data unsafe_message chosen survivor own_group"


def torchrun(folder, cases, *flags):
    launcher, node = REPOSITORY / "benchmarks/loopback_torchrun.py", REPOSITORY / "tests/distributed/node_cases.py"
    return Program(launcher, "--nproc-per-node", 2, *flags, node, folder, *cases.split()).finish(seconds=200)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("nodes")
    (path / "output").write_text(torchrun(path, CASES))
    return path


def outcomes(folder, case):
    return [torch.load(folder / f"{case}-{rank}.pt", weights_only=False) for rank in (0, 1)]


def agreed(folder, case):
    first, second = outcomes(folder, case)
    assert_same(first.model, second.model, 0)
    assert {**vars(first), "model": None} == {**vars(second), "model": None}
    return first


def samples(folder, case):
    return [list(map(int, (folder / f"{case}-{rank}.txt").read_text().split())) for rank in (0, 1)]


def test_an_epoch_is_each_sample_once_over_all_nodes(folder):
    result, (first, second) = agreed(folder, "shared"), samples(folder, "shared")
    assert first and second and sorted(first + second) == sorted(2 * list(range(2003)))
    assert result.samples == 4006 and result.history[-1].metrics["accuracy"] > 0.8


def test_only_the_first_node_reports_and_writes(folder):
    assert (folder / "output").read_text().count("Trained") == 1 and not (folder / "run-1").exists()
    torch.testing.assert_close(torch.load(folder / "run-0/model.pt"), agreed(folder, "shared").model.state_dict())


def test_a_slow_node_does_less(folder):
    fast, slow = samples(folder, "slow")
    assert sorted(fast + slow) == list(range(1600)) and len(fast) > 1.5 * len(slow)
    assert agreed(folder, "slow").steps == 200


def test_limits_and_the_callback_are_global(folder):
    assert agreed(folder, "uneven").steps == 30
    assert [agreed(folder, case).stopped for case in ("stopped", "timed")] == ["callback", "seconds"]


def test_ranks_on_one_host_divide_its_cpus(folder):
    assert agreed(folder, "divided").steps == 2 * max(1, available_cpus() // 2)


def test_a_row_that_one_node_touched_is_not_washed_out(folder):
    first, second, both, neither = agreed(folder, "rows").model.weight[:, 0].tolist()
    assert 45 <= first <= 50 and 45 <= second <= 50 and 45 <= both <= 100 and neither == 0


def test_average_every(folder):
    assert (folder / "mixed-0.01").exists() and not (folder / "mixed-1000").exists()


def test_the_whole_ensemble_comes_back(folder):
    result = agreed(folder, "independent")
    assert_same(result.model, train(mlp, mode="independent", members=3, epochs=2).model)
    assert "member2/accuracy" in result.history[-1].metrics


def test_own_step_scheduler_logs_and_patience(folder):
    result = agreed(folder, "own_loop")
    assert (result.stopped, [each.step for each in result.history]) == ("patience", [10, 20, 30, 40])
    assert result.model[0].bias[0] == result.history[1].metrics["bias"]
    for place, evaluation in enumerate(result.history):
        rates = [value for name, value in evaluation.train.items() if name.startswith("rate")]
        assert rates == pytest.approx([0.1 / 2**place] * len(rates))
    assert 1.3 < sum(each.train["node"] for each in result.history) / 4 < 2.7


def test_a_compiled_sparse_step(folder):
    losses = [each.train["loss"] for each in agreed(folder, "compiled").history]
    assert losses == sorted(losses, reverse=True) and len(losses) == 3


@pytest.mark.parametrize("name", ["rank", "worker", "both"])
def test_a_dataset_that_splits_itself(name, folder):
    assert sorted(sum(samples(folder, name), [])) == list(range(90))
    assert name == "rank" or sum(map(int, (folder / f"{name}-reads").read_text().split())) == 90


def test_what_is_refused(folder):
    for sync, other_data in outcomes(folder, "refused"):
        assert "one node only" in sync and "the same data" in other_data


def test_a_failed_node_fails_the_other(folder):
    assert outcomes(folder, "survivor") == [("ConnectionError", 2), ("WorkerError", 2)]


def test_the_callers_own_process_group(folder):
    assert outcomes(folder, "own_group") == [(11, {"127.0.0.1"})] * 2


def test_a_killed_node_is_restarted_from_the_checkpoint(tmp_path):
    torchrun(tmp_path, "killed", "--max-restarts", 1)
    counts = collections.Counter(sum(samples(tmp_path, "killed"), []))
    assert (tmp_path / "killed").exists() and agreed(tmp_path, "killed").steps == 100
    assert len(counts) == 800 and sum(counts.values()) < 1200 and 1 in counts.values()


def test_without_torchrun_no_group_is_made():
    seen = []
    train(mlp(), evaluate=lambda model: {}, callback=lambda _: seen.append(torch.distributed.is_initialized()))
    assert seen == [False]


def test_a_layer_that_is_unfrozen_later_holds_the_work_of_both_nodes(folder):
    assert agreed(folder, "unfrozen").model.weight.ne(0).all()


def test_no_part_of_a_nodes_own_data_is_left_out(folder):
    for refusal, stream_samples in outcomes(folder, "own_data"):
        assert "`data` differs between the nodes" in refusal and stream_samples == 200


def test_nodes_unpickle_no_object(folder):
    assert all("more than tensors and plain values" in error for error in outcomes(folder, "unsafe_message"))


def test_a_dense_model_is_left_to_one_node_and_a_sparse_one_gets_both_and_their_counts(folder):
    dense, sparse = zip(*outcomes(folder, "chosen"), strict=True)
    for first, second in (dense, sparse):
        assert_same(first.model, second.model, 0)
    assert samples(folder, "short")[1] == [] and sorted(samples(folder, "short")[0]) == list(range(400))
    assert dense[0].model[1].num_batches_tracked == 50
    table = sparse[0].model
    assert sparse[0].workers > 1 and (table.uses == 1).all() and table.highest == 19_999
    assert 19_800 <= table.total <= 20_000
