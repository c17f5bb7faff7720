"""Real frameworks at a known pace: `stacks.py NAME SAMPLE_S [HANG_AFTER]`. A batch is 4 samples, and a step 50 ms."""

import itertools
import sys
import tarfile
import tempfile
import threading
import time
from io import BytesIO

import torch
from torch.utils.data import DataLoader, Dataset

import dltop

BATCH, STEP_S = 4, 0.05
name, SAMPLE_S = sys.argv[1], float(sys.argv[2])
HANG_AFTER, loaded = int(sys.argv[3]) if sys.argv[3:] else None, itertools.count()


def load(sample=None):
    time.sleep(SAMPLE_S)
    if HANG_AFTER and next(loaded) >= HANG_AFTER:
        threading.Event().wait()
    return {"features": torch.ones(3)}


class Rows(Dataset):
    def __init__(self, length=10**6):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return load()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def forward(self, features):
        time.sleep(STEP_S)
        return {"loss": self.layer(features).sum()}


def loop(batches):
    for _ in batches:
        time.sleep(STEP_S)


def lightning(devices=1):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=devices, max_epochs=-1, val_check_interval=150, **quiet)
    trainer.fit(Module(), DataLoader(Rows(), BATCH, num_workers=1), DataLoader(Rows(8), BATCH))


def lightning_ranks():
    lightning(devices=2)


def trainer():
    from transformers import Trainer, TrainingArguments

    options = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": 2, "dataloader_num_workers": 1}
    arguments = TrainingArguments(tempfile.mkdtemp(), use_cpu=True, save_strategy="no", disable_tqdm=True, **options)
    Trainer(Model(), arguments, train_dataset=Rows()).train()


def accelerate():
    from accelerate import Accelerator

    loop(Accelerator(cpu=True).prepare(DataLoader(Rows(), BATCH, num_workers=1)))


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, second = (StatefulDataLoader(Rows(), BATCH, num_workers=1) for _ in range(2))
    list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    del first
    loop(second)


def webdataset():
    import webdataset

    path = f"{tempfile.mkdtemp()}/shard.tar"
    with tarfile.open(path, "w") as shard:
        for number in range(8000):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = 1
            shard.addfile(member, BytesIO(b"x"))
    samples = webdataset.WebDataset(path, shardshuffle=False).map(load).to_tuple("features").batched(BATCH)
    loop(webdataset.WebLoader(samples, batch_size=None, num_workers=1))


def streaming():
    from datasets import load_dataset

    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.write('{"a": 1}\n' * 20_000)
        file.flush()
        rows = load_dataset("json", data_files=file.name, split="train", streaming=True).map(load)
        loop(DataLoader(rows, BATCH, num_workers=1))


def tensorflow():
    import tensorflow as tf

    def read(index):
        load()
        return index

    rows = tf.data.Dataset.range(10**6).map(lambda index: tf.numpy_function(read, [index], tf.int64))
    watched = dltop.watch(rows.batch(BATCH).prefetch(2), name="tf")
    assert len(watched) == 10**6 // BATCH and watched.element_spec.dtype == tf.int64
    loop(watched)


def ray():
    import ray

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=200 << 20)
    rows = ray.data.range(20_000, override_num_blocks=10).iter_torch_batches(
        batch_size=BATCH, prefetch_batches=1, collate_fn=lambda batch: [load() for _ in range(BATCH)].pop()
    )
    loop(dltop.watch(rows, name="ray"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[name]()
