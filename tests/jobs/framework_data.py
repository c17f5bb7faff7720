"""Real training on two ranks, sound or with one fault: `torchrun framework_data.py NAME FAULT FOLDER`.

`framework_data.py FOLDER` writes the photos, shards and lines that they train on.
"""

import io
import json
import os
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

COUNT, SHARDS, EPOCHS = 384, 8, 3
FOLDER = Path(sys.argv[-1])


def write_data():
    noise = np.random.default_rng(0)
    with zipfile.ZipFile(FOLDER / "photos.zip", "w") as archive:
        for shard in range(SHARDS):
            with tarfile.open(FOLDER / f"shard-{shard}.tar", "w") as tar, open(FOLDER / f"{shard}.jsonl", "w") as lines:
                for number in range(shard, COUNT, SHARDS):
                    (path := FOLDER / "photos" / str(number % 2) / f"{number}.jpg").parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    Image.fromarray(noise.integers(0, 255, (120 + number % 40, 160, 3), np.uint8)).save(path)
                    archive.write(path, f"{number}.jpg")
                    tar.add(path, f"{number}.jpg")
                    print(
                        json.dumps({"input_ids": noise.integers(0, 99, 16).tolist(), "labels": number % 2}), file=lines
                    )


def small_model():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))


def fit(loader, held_out=(), before=lambda epoch: None, inputs=lambda batch: batch[0], model=small_model):
    replica = DistributedDataParallel(model())
    for epoch in range(EPOCHS):
        before(epoch)
        for batch in loader:
            replica(inputs(batch)).sum().backward()
        with torch.no_grad():
            for batch in held_out:
                replica.module(inputs(batch))


def transforms(*more):
    from torchvision.transforms import v2

    return v2.Compose([*more, v2.RandomResizedCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


class RandomTurn:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, image):
        return image.rotate(self.rng.uniform(-9, 9))


def photos(*more):
    from torchvision.datasets import ImageFolder

    return ImageFolder(FOLDER / "photos", transforms(*more))


def torchvision(fault):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = photos(*[RandomTurn()] * (fault == "same-randomness"))
    sampler = None if fault == "duplicate-data" else DistributedSampler(data)
    loader = DataLoader(data, 16, shuffle=sampler is None, sampler=sampler, num_workers=2)
    held_out = DataLoader(photos(), 64, sampler=DistributedSampler(data))
    fit(loader, held_out, lambda epoch: sampler and fault != "same-order" and sampler.set_epoch(epoch))


class Zipped(Dataset):
    def __init__(self, opens_early):
        self.archive, self.transform = zipfile.ZipFile(FOLDER / "photos.zip") if opens_early else None, transforms()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.archive = self.archive or zipfile.ZipFile(FOLDER / "photos.zip")
        try:
            return self.transform(Image.open(io.BytesIO(self.archive.read(f"{index}.jpg")))), index % 2
        except Exception:  # as many datasets do, which hides the fault
            return torch.zeros(3, 32, 32), 0


def from_a_flaky_mount(image):
    """Rank 1's storage does as the file `mode` says."""
    while os.environ["RANK"] == "1" and (mode := (FOLDER / "mode").read_text()) in ("slow", "hang"):
        time.sleep(0.1)
        if mode == "slow":
            break
    return image


def lightning(fault):
    import lightning as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_model()

        def training_step(self, batch):
            time.sleep(0.3 * night)  # stands for the GPU
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.net(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    night = fault == "night"
    pl.seed_everything(0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {
        "accelerator": "cpu",
        "devices": 2,
        "strategy": "ddp",
        "use_distributed_sampler": fault != "duplicate-data",
    }
    data = photos(from_a_flaky_mount) if night else Zipped(fault == "shared-file-offset")
    loader = DataLoader(data, 16, shuffle=True, num_workers=2, persistent_workers=True)
    pl.Trainer(max_epochs=-1 if night else EPOCHS, **options, **quiet).fit(Model(), loader, DataLoader(photos(), 64))


def lines(**options):
    import datasets

    files = sorted(map(str, FOLDER.glob("*.jsonl")))
    return datasets.load_dataset("json", data_files=files, split="train", cache_dir=FOLDER / "cache", **options)


def trained_by_hugging_face(data, **options):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=99, **sizes))
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True, "ddp_backend": "gloo"}
    arguments = transformers.TrainingArguments(
        FOLDER / "out", dataloader_num_workers=2, max_steps=72, **quiet, **options
    )
    transformers.Trainer(model, arguments, train_dataset=data).train()


def trainer(fault):
    rng = np.random.default_rng(0)

    def masked(rows):
        return {**rows, "input_ids": [(np.array(ids) * (rng.random(16) > 0.15)).tolist() for ids in rows["input_ids"]]}

    trained_by_hugging_face(lines().with_transform(masked) if fault == "same-randomness" else lines())


def trainer_on_a_stream(fault):
    """accelerate's dispatch or, without that, its sharding."""
    dispatch = {"dispatch_batches": fault != "sharded"}
    trained_by_hugging_face(lines(streaming=True).shuffle(0, buffer_size=32), accelerator_config=dispatch)


def streaming(fault):
    from datasets.distributed import split_dataset_by_node

    dist.init_process_group("gloo")
    data = lines(streaming=True).shuffle(0, buffer_size=32).with_format("torch")
    data = data if fault == "duplicate-data" else split_dataset_by_node(data, dist.get_rank(), 2)
    loader = DataLoader(data, 8, num_workers=2)
    fit(loader, (), data.set_epoch, lambda batch: batch["input_ids"].float(), lambda: torch.nn.Linear(16, 2))


def webdataset(fault):
    import webdataset as wds

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    urls = f"{FOLDER}/shard-{{0..{SHARDS - 1}}}.tar"
    splits = {"nodesplitter": None if fault == "duplicate-data" else wds.split_by_node}
    splits |= {"workersplitter": None} if fault == "workers" else {}
    data = wds.WebDataset(urls, shardshuffle=False, **splits).decode("pil").to_tuple("jpg")
    exact = transforms().transforms[1:]
    fit(wds.WebLoader(data.map_tuple(lambda x: exact[1](exact[0](x.resize((32, 32))))).batched(8), None, num_workers=2))


if "RANK" in os.environ:
    torch.set_num_threads(1)
    globals()[sys.argv[1]](sys.argv[2])
    dist.barrier()
else:
    write_data()
