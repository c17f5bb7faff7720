"""The batch behind a crash, and what real batches are seen to hold."""

import sys

import pytest
from harness import HOOKED, diagnosed, dltop, dltop_json, python, run, script, watching

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("one_short", ["sample 21 (/data/clip-21.mp4)", "frames is 19×7, against 24×7"]),
        ("all_differ", ["frames differs from sample to sample", "Pad it"]),
        ("too_large", ["was 4×900×7, against 4×24×7", "samples 20, 21, 22, 23."]),
        ("no_batch", ["StopIteration", "drop_last=True"]),
        ("bad_file", ["Replace or drop"]),
        ("growing_file", ["still being written"]),
        ("bad_call", ["Check the call"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_crash_names_what_is_odd_about_its_batch(name, workers, words):
    assert (
        "dltop" not in run([*HOOKED, *script("odd_batches.py", name, workers)], status=1).stderr.split("Traceback")[0]
    )
    finding = dltop_json("report")["findings"][0]
    said = " ".join(finding[part] for part in ("summary", "fix", "evidence"))
    assert finding["state"] == "crashed" and [word for word in words if word not in said] == [], said
    assert ("drop that file" in said) == (name == "bad_file")


PADDED = """
import sys, time, torch
def pad(indices):
    ids = torch.zeros(8, int(sys.argv[1]), dtype=torch.long)
    for row in range(8):
        ids[row, : 10 + 10 * row] = torch.randint(5, 9000, (10 + 10 * row,))
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}
for _ in torch.utils.data.DataLoader(range(40), collate_fn=pad):
    time.sleep(0.02)
"""


def test_padding_is_counted_and_runs_are_compared_by_real_tokens(tmp_path):
    for width in (180, 80):
        python(PADDED, width)
        (tmp_path / f"{width}.json").write_text(dltop("report", "--json").stdout)
    shapes = dltop_json("report", tmp_path / "180.json")["ranks"][0]["loaders"][0]["shapes"]
    assert [(each["name"], each["shape"], each["dtype"]) for each in shapes["usual"]] == [
        ("input_ids", [8, 180], "int64"),
        ("attention_mask", [8, 180], "int64"),
    ]
    padding = shapes["padding"]
    assert [padding[name] / padding["batches"] for name in ("real", "to_longest", "padded")] == [360, 640, 1440]
    assert dltop_json("compare", tmp_path / "180.json", tmp_path / "80.json")["measured_in"] == "real tokens/s"


SEEDED = """
import sys, numpy, torch
class Noisy:
    def __len__(self):
        return 24
    def __getitem__(self, index):
        return numpy.random.rand()
def seed(worker):
    numpy.random.seed(worker if sys.argv[1] == "by number" else torch.initial_seed() % 2**32)
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.1)
loader = torch.utils.data.DataLoader(Noisy(), 4, num_workers=1, worker_init_fn=seed)
for epoch in range(3):
    for batch in loader:
        (weight * batch).sum().backward()
        optimizer.step()
"""


@slow
@pytest.mark.parametrize(("seeding", "codes"), [("by number", ["same-randomness"]), ("as advised", [])])
def test_a_worker_that_begins_every_epoch_alike_is_warned_of(seeding, codes):
    python(SEEDED, seeding)
    assert [finding["code"] for finding in dltop_json("report")["findings"] if finding["warning"]] == codes


REDRAWS = """
import itertools, time, torch
class Crops:
    def __getitem__(self, index):
        for number in itertools.count() if index == 9 else ():
            path = f"/data/img_{number}.jpg"
            sum(range(10**5))
for _ in torch.utils.data.DataLoader(Crops(), sampler=range(99), num_workers=1, collate_fn=list):
    time.sleep(0.05)
"""


@slow
def test_the_file_that_an_endless_redraw_is_on_is_not_blamed(spawn, monkeypatch):
    monkeypatch.setenv("DLTOP_PY_SPY", "/nonexistent")
    with watching(spawn([*HOOKED, sys.executable, "-c", REDRAWS]).pid) as feed:
        finding = diagnosed(feed, "worker-spinning", also=["cpu-saturated"])
    assert finding.file is None and "drop" not in finding.fix
