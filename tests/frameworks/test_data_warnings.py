"""Real training on two ranks raises no warning, and does once it is broken on purpose."""

import pytest
from harness import HOOKED, JOBS, TORCHRUN, dltop_json, run, script

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    run(script("framework_data.py", folder := tmp_path_factory.mktemp("data")))
    return folder


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("torchvision", "none", None),
        ("torchvision", "duplicate-data", "DistributedSampler"),
        ("torchvision", "same-order", "set_epoch"),
        ("torchvision", "same-randomness", "ImageFolder.transform.transforms[0].rng"),
        ("lightning", "none", None),
        ("lightning", "duplicate-data", "50%"),
        ("lightning", "shared-file-offset", "photos.zip"),
        ("trainer", "none", None),
        ("trainer", "same-randomness", "rng in masked"),
        ("trainer_on_a_stream", "dispatched", None),
        ("trainer_on_a_stream", "sharded", None),
        ("streaming", "none", None),
        ("streaming", "duplicate-data", "split_dataset_by_node"),
        ("webdataset", "none", None),
        ("webdataset", "duplicate-data", "split_by_node"),
        ("webdataset", "workers", "all 2 workers"),
    ],
)
def test_only_a_broken_job_gets_a_warning(data, name, fault, words):
    run([*HOOKED, *TORCHRUN, JOBS / "framework_data.py", name, fault, data], env={"HF_HUB_OFFLINE": "1"})
    report = dltop_json("report")
    warnings = [(each["code"], each["summary"] + each["fix"]) for each in report["findings"] if each["warning"]]
    assert report["state"] == "finished" and len(report["ranks"]) == 2
    assert all(rank["replicas"] for rank in report["ranks"]) and report["ranks"][0]["loaders"][0]["checks"]["prints"]
    assert [code for code, _ in warnings] == [fault.replace("workers", "duplicate-data")] * bool(words), warnings
    assert all(words in said for _, said in warnings), warnings
