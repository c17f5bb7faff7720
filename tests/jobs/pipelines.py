"""Real image pipelines that time themselves: `pipelines.py NAME FAULT SECONDS`. It prints its timers as it ends.

FAULT is `none`, or makes one file `corrupt`, `slow` or `stuck`. The files are written to the working folder.
"""

import io
import json
import multiprocessing
import os
import sys
import tarfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate

name, FAULT, SECONDS = sys.argv[1], sys.argv[2], float(sys.argv[3])
BATCH, PHOTOS, SIDE, STEP_S, SLOW_S = 8, 96, 160, 0.02, 1.5
CULPRIT, BAD_SHARD = Path("photos/1/0057.jpg"), Path("shard-2.tar")
STAGES = ["all", "read", "augment"]
fetching = multiprocessing.RawArray("d", len(STAGES))  # only the training loader's one worker adds to it
loop = dict.fromkeys(["input", "step", "pause"], 0.0)


@contextmanager
def timing(stage):
    began = time.perf_counter()
    yield
    fetching[STAGES.index(stage)] += time.perf_counter() - began


def photo():
    encoded = io.BytesIO()
    Image.fromarray(np.random.randint(255, size=(3 * SIDE, 3 * SIDE, 3), dtype=np.uint8)).save(encoded, "JPEG")
    return encoded.getvalue()


def serve_slowly(path, content):
    while True:
        with open(path, "wb", buffering=0) as pipe:
            time.sleep(SLOW_S)
            pipe.write(content)
        time.sleep(0.2)  # the reader must see the end before the pipe is opened again


def spoil(path):
    """A named pipe stands for storage that is slow, or never answers."""
    content = path.read_bytes()
    if FAULT == "corrupt":
        path.write_bytes(content[: len(content) // 2 + 100])
    elif FAULT != "none":
        path.unlink()
        os.mkfifo(path)
        if FAULT == "slow":
            threading.Thread(target=serve_slowly, args=(path, content), daemon=True).start()


def write_photos():
    content, paths = photo(), [Path(f"photos/{number % 2}/{number:04}.jpg") for number in range(PHOTOS)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return paths


class TimedCompose:
    """Runs a library's list of transforms, and times the one that is the costly augmentation."""

    def __init__(self, transforms, costly):
        self.transforms, self.costly = transforms, costly

    def __call__(self, image):
        with timing("all"):
            for transform in self.transforms:
                if type(transform).__name__ == self.costly:
                    with timing("augment"):
                        image = transform(image)
                else:
                    image = transform(image)
        return image


class TimedReads(Dataset):
    """What a sample takes beyond its transforms is the reading of its file."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        began, before = time.perf_counter(), fetching[0]
        sample = self.dataset[index]
        took = time.perf_counter() - began
        fetching[1] += took - (fetching[0] - before)
        fetching[0] = before + took
        return sample


def collate(samples):
    with timing("all"):
        return default_collate(samples)


def loader_of(dataset):
    spoil(CULPRIT)
    return DataLoader(TimedReads(dataset), BATCH, shuffle=True, num_workers=1, collate_fn=collate)


def folder(version):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    write_photos()
    last = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)] if version is v2 else [version.ToTensor()]
    transforms = [version.RandomResizedCrop(SIDE), version.ElasticTransform(sigma=2.0), *last]
    return loader_of(ImageFolder("photos", TimedCompose(transforms, "ElasticTransform")))


def held_out():
    return DataLoader([(torch.ones(3, 8, 8), 0)] * 80, BATCH)


class Clock:
    """Divides the loop's time, from the first batch on. The calls to torch's loaders are input, in any framework."""

    def __init__(self):
        self.began = self.last = None
        self.waited = 0.0
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        iterate, advance = DataLoader.__iter__, iterator.__next__

        def __iter__(loader):
            with self.waiting():
                return iterate(loader)

        def __next__(batches):
            with self.waiting():
                return advance(batches)

        DataLoader.__iter__, iterator.__next__ = __iter__, __next__

    @contextmanager
    def waiting(self):
        began = time.perf_counter()
        try:
            yield
        finally:
            self.waited += time.perf_counter() - began

    def book(self, part):
        now = time.perf_counter()
        if self.began is None:
            self.began = now
        else:
            loop["input"] += self.waited
            loop[part] += now - self.last - self.waited
        self.last, self.waited = now, 0.0
        if now - self.began > SECONDS:
            timers = {"fetching": dict(zip(STAGES, fetching, strict=True)), "loop": loop}
            print("TIMERS", json.dumps(timers), flush=True)
            os._exit(0)  # shutting down would take time that the timers do not have


clock, model = Clock(), torch.nn.Conv2d(3, 1, 1, stride=16)


def step(images):
    time.sleep(STEP_S)
    return model(images).sum()


def train(loader):
    validation = held_out()
    while True:
        for images, _ in loader:
            step(images).backward()
            clock.book("step")
        with torch.no_grad():
            for images, _ in validation:
                step(images)
        clock.book("pause")


def v1():
    from torchvision import transforms

    train(folder(transforms))


def v2():
    from torchvision.transforms import v2

    train(folder(v2))


def timm():
    from timm.data import ImageDataset, create_transform

    write_photos()
    transforms = create_transform(2 * SIDE, is_training=True, auto_augment="rand-m9-n36").transforms
    train(loader_of(ImageDataset("photos", transform=TimedCompose(transforms, "RandAugment"))))


def albumentations():
    import albumentations as library
    import cv2
    from albumentations.pytorch import ToTensorV2

    class ElasticTransform(library.ElasticTransform):
        def __call__(self, **data):
            with timing("augment"):
                return super().__call__(**data)

    class Photos(Dataset):
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            image = read_photo(paths[index])
            with timing("all"):
                return transform(image=image)["image"], 0

    def read_photo(path):
        return np.asarray(Image.open(path).convert("RGB"))

    cv2.setNumThreads(0)
    paths, crop = write_photos(), library.RandomCrop(2 * SIDE, 2 * SIDE)
    transform = library.Compose([crop, ElasticTransform(p=1), library.Normalize(), ToTensorV2()])
    train(loader_of(Photos()))


def lightning():
    import lightning
    from torchvision.transforms import v2

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return step(batch[0])

        def on_train_batch_end(self, *_):
            clock.book("step")

        def validation_step(self, batch):
            step(batch[0])

        def on_validation_start(self):
            clock.book("step")

        def on_train_epoch_end(self):
            clock.book("pause")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    lightning.Trainer(accelerator="cpu", max_epochs=-1, **quiet).fit(Module(), folder(v2), held_out())


def trainer():
    import datasets
    from torchvision.transforms import v2
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, images):
            return {"loss": step(images)}

    class Timer(TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.book("step")

    def prepare(rows):
        return {"images": [transform(image) for image in rows["image"]]}

    transforms = [v2.RandomResizedCrop(SIDE), v2.ElasticTransform(sigma=2.0), v2.ToImage(), v2.ToDtype(torch.float32)]
    transform, paths = TimedCompose(transforms, "ElasticTransform"), list(map(str, write_photos()))
    table = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image()).with_transform(prepare)
    spoil(CULPRIT)
    options = {"dataloader_num_workers": 1, "remove_unused_columns": False, "disable_tqdm": True, "max_steps": 10**6}
    arguments = TrainingArguments("out", use_cpu=True, per_device_train_batch_size=BATCH, save_strategy="no", **options)
    Trainer(Model(), arguments, collate, TimedReads(table), callbacks=[Timer()]).train()


def webdataset():
    import webdataset
    from torchvision.transforms import v2

    class TimedStream(torch.utils.data.IterableDataset):
        def __iter__(self):
            batches = iter(samples.batched(BATCH))
            while True:
                began, before = time.perf_counter(), fetching[0]
                if (batch := next(batches, None)) is None:
                    return
                fetching[0] = before + time.perf_counter() - began
                yield batch

    content = photo()
    for shard in range(4):
        with tarfile.open(f"shard-{shard}.tar", "w") as archive:
            for number in range(PHOTOS // 4):
                member = tarfile.TarInfo(f"{number:04}.jpg")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    spoil(BAD_SHARD)
    transforms = [v2.RandomResizedCrop(SIDE), v2.ElasticTransform(sigma=2.0), v2.ToImage(), v2.ToDtype(torch.float32)]
    samples = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=False).decode("pil").to_tuple("jpg", "__key__")
    samples = samples.map_tuple(TimedCompose(transforms, "ElasticTransform"), None)
    train(webdataset.WebLoader(TimedStream(), batch_size=None, num_workers=1))


if __name__ == "__main__":
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork")
    globals()[name]()
