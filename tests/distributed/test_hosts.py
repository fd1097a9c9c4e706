"""Two nodes on hosts of their own, which are network namespaces."""

import pytest

from benchmarks import hosts, hosts_job, network, soak_job


@pytest.mark.timeout(300)
def test_a_cut_link_is_named_and_the_restarted_run_skips_no_sample(tmp_path):
    if not network.is_possible():
        pytest.skip("needs iproute2 and the right to make network namespaces")
    seconds, counts = hosts.survive("a cut link", tmp_path)
    assert seconds > hosts_job.SILENCE_SECONDS / 2  # nothing but the silence tells of a cut
    assert min(counts) == soak_job.EPOCHS
