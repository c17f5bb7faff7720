"""Real growth and real limits."""

import pytest
from harness import HOOKED, after_batches, diagnosed, dltop_json, run, script, snapshot_where, watching
from isolation import cgroup, needs_namespaces, with_tmpfs


def memory_cgroup(mebibytes):
    return cgroup("memory", {"memory.limit_in_bytes": mebibytes << 20}, {"memory.max": mebibytes << 20})


@pytest.mark.parametrize("hooked", [True, False], ids=["hook", "no hook"])
@pytest.mark.slow
def test_copy_on_read(job, hooked):
    with watching(job("python_objects", hooked=hooked).pid) as feed:
        assert "from copied pages" in diagnosed(feed, "copy-on-read", 90).summary


@pytest.mark.slow
def test_a_leak_gives_its_rate_and_the_time_left_and_shows_to_a_latecomer(job):
    with memory_cgroup(3072) as limited:
        child = job("leak", under=limited)
        with watching(child.pid) as feed:
            summary = diagnosed(feed, "worker-leak", 90).summary
        assert "MiB/s; the cgroup's 3.0 GiB is full in" in summary
        with watching(child.pid) as feed:
            diagnosed(feed, "worker-leak", 15)
        child.stop()


@pytest.mark.slow
def test_batches_that_the_loop_keeps(job):
    child = job("keeps_batches", under=["prlimit", "--nofile=2000"])
    with watching(child.pid) as feed:
        assert "2,000 descriptors run out in" in diagnosed(feed, "batches-retained").summary
    assert dltop_json("--pid", child.pid, "--once")["state"] == "leak"


@pytest.mark.slow
def test_a_watchdog_that_asks_about_leaks_waits_to_see_them(job):
    child = job("python_objects")
    snapshot = dltop_json("--pid", child.pid, "--once", "--fail-on", "leak", status=3)
    assert "copy-on-read" in [finding["code"] for finding in snapshot["findings"]]


@pytest.mark.slow
def test_a_nearly_full_cgroup(spawn):
    with memory_cgroup(2048) as limited:
        child = spawn([*limited, *HOOKED, *script("catalogue.py", "holds")])
        child.line("READY")
        with watching(child.pid) as feed:
            memory = after_batches(feed, 5).ranks[0].memory
            child.tell(int(memory.limit_bytes * 0.96) - memory.used_bytes)
            assert "of the cgroup's 2.0 GiB" in diagnosed(feed, "memory-pressure").summary
        child.stop()


@pytest.mark.slow
def test_a_real_oom_kill_is_evidence(job):
    with memory_cgroup(700) as limited:
        child = job("glutton", under=limited)
        with watching(child.pid) as feed:
            after_batches(feed, 1)
            finding = snapshot_where(feed, lambda s: s.findings and "OOM kill" in s.findings[0].summary).findings[0]
        assert (finding.code, finding.sample) == ("worker-died", 770)
        child.stop()


@needs_namespaces
def test_a_nearly_full_shared_memory_mount(job):
    child = job("large_batches", 1, under=with_tmpfs("/dev/shm", "size=100m"))
    with watching(child.pid) as feed:
        after_batches(feed, 3)
        with open(f"/proc/{child.pid}/root/dev/shm/other", "wb") as other:
            other.write(bytes(86 << 20))
        assert "of /dev/shm's 100 MiB" in diagnosed(feed, "shm-pressure").summary


@needs_namespaces
def test_a_full_shared_memory_mount_is_named_after_the_crash():
    command = [*with_tmpfs("/dev/shm", "size=8m"), *HOOKED, *script("catalogue.py", "large_batches", 16)]
    run(command, status=1)
    (finding,) = dltop_json("report")["findings"]
    assert "--shm-size" in finding["fix"]
