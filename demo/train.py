"""Trains a small convnet on JPEG files, and misbehaves on request. Watch it with `dltop --pid`."""

from __future__ import annotations

import argparse
import ast
import itertools
import os
import random
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

import dltop

dltop.instrument()

IMAGE_SIZE = 64
GENERATED_IMAGES, GENERATED_SIZE = 4096, 160
SHAPES = ("ellipse", "rectangle", "line")
FAULTS = {
    "slow-decode": "every image is enlarged and blurred first",
    "slow-read": "every file takes 10 ms to arrive, as from an object store",
    "slow-sample": "one image in a thousand takes seconds",
    "slow-collate": "batches are built through Python lists",
    "slow-start": "workers take 3 s to start, in every short epoch",
    "slow-upload": "one upload takes a minute: stalled, and then healthy again",
    "stall": "a worker waits for ever on a socket: stalled, and hung after five minutes",
    "spin": "a worker retries for ever",
    "lost-batch": "a batch cannot be pickled: hung at once, since that is proof",
    "main-stall": "the training thread waits for ever on a lock",
    "error": "an image is corrupt",
    "kill": "a worker is killed",
    "leak": "workers cache every image they decode",
    "keep-batches": "the loop keeps every batch's labels",
}


def generate_images(folder: Path) -> None:
    """Draw one shape on each image. The shape is its class."""
    print(f"Drawing {GENERATED_IMAGES} JPEG files in {folder}", flush=True)
    draft, generator = folder.with_suffix(".partial"), random.Random(0)
    for number in range(GENERATED_IMAGES):
        shape = SHAPES[number % len(SHAPES)]
        background, ink = (tuple(generator.randrange(low, low + 110) for _ in range(3)) for low in (0, 140))
        image = Image.new("RGB", (GENERATED_SIZE, GENERATED_SIZE), background)
        left, top = generator.randrange(60), generator.randrange(60)
        box = (left, top, left + generator.randrange(50, 100), top + generator.randrange(50, 100))
        getattr(ImageDraw.Draw(image), shape)(box, fill=ink, width=8)
        (draft / shape).mkdir(parents=True, exist_ok=True)
        image.save(draft / shape / f"{number:05}.jpg", quality=90)
    draft.rename(folder)


class Photos(Dataset[tuple[Any, int]]):
    """The JPEG files under a folder, each labelled by the folder that it is in."""

    def __init__(self, folder: Path, fault: str | None, fault_at: float) -> None:
        self.paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        self.classes = sorted({path.parent for path in self.paths})
        self.fault, self.fault_at = fault, fault_at
        self.cache: list[Image.Image] = []

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        worker = torch.utils.data.get_worker_info()
        due = time.time() >= self.fault_at
        if due and self.fault in ACCIDENTS and (worker is None or worker.id == worker.num_workers - 1):
            ACCIDENTS[self.fault]()
        image = self.decode(index, self.fault if due else None)
        pixels = np.asarray(image.resize((IMAGE_SIZE, IMAGE_SIZE)), dtype=np.float32) / 255
        return torch.from_numpy(pixels).permute(2, 0, 1), self.classes.index(self.paths[index].parent)

    def decode(self, index: int, fault: str | None) -> Image.Image:
        if fault == "slow-read":
            time.sleep(0.01)
        with Image.open(self.paths[index]) as file:
            image = file.convert("RGB")
        if fault == "slow-decode":
            image = image.resize((768, 768)).filter(ImageFilter.GaussianBlur(4))
        if fault == "slow-sample" and index % 1000 == 213:
            time.sleep(3.5)  # a huge file, on its way from storage
        if fault == "leak":
            self.cache.append(image.resize((IMAGE_SIZE, IMAGE_SIZE)))
        return image


def download_label() -> None:
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as store:
        store.recv(1024)  # the server never answers


def upload_checkpoint() -> None:
    time.sleep(60)  # a slow link


def pick_crop() -> None:
    while random.random() < 1:  # no crop is ever good enough
        pass


def read_header() -> None:
    raise OSError("broken data stream when reading image file")


ACCIDENTS: dict[str, Callable[[], None]] = {
    "stall": download_label,
    "spin": pick_crop,
    "error": read_header,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


class Collate:
    def __init__(self, fault: str | None, fault_at: float) -> None:
        self.fault, self.fault_at = fault, fault_at

    def __call__(self, samples: list[tuple[Any, int]]) -> Any:
        fault = self.fault if time.time() >= self.fault_at else None
        if fault == "slow-collate":
            rows = []
            for image, _ in samples:
                rows.append([[[float(np.clip(x, 0, 1)) for x in row] for row in plane] for plane in image.numpy()])
            return torch.tensor(rows), torch.tensor([label for _, label in samples])
        return threading.Lock() if fault == "lost-batch" else default_collate(samples)


def open_catalogue(worker_id: int) -> None:
    time.sleep(3)


def make_model(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise((3, 16, 32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def settings(text: str) -> dict[str, Any]:
    pairs = (word.split("=") for word in text.replace(",", " ").split())
    try:
        return {name: ast.literal_eval(value) for name, value in pairs}
    except SyntaxError as error:
        raise ValueError(text) from error


def parse_options() -> argparse.Namespace:
    faults = "\n".join(f"  {name:<14}{what}" for name, what in FAULTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"faults:\n{faults}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="a folder of your own JPEG files, in one subfolder a class")
    parser.add_argument("--fault", choices=FAULTS, metavar="FAULT", help="see below")
    parser.add_argument("--fault-after", type=float, default=5, metavar="S", help="seconds of health first (5)")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--set", type=settings, default={}, metavar="SETTINGS", help="as dltop advises: 'a=1, b=2'")
    parser.add_argument("--steps", type=int, help="default: until stopped")
    options = parser.parse_args()
    if options.data is None:
        options.data = Path(__file__).with_name("images")
        if not options.data.exists():
            generate_images(options.data)
    return options


def main() -> None:
    options = parse_options()
    fault, fault_at = options.fault, time.time() + options.fault_after
    photos = Photos(options.data.expanduser(), fault, fault_at)
    if not len(photos):
        raise SystemExit(f"There are no .jpg or .jpeg files under {options.data}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)  # leave the other cores to the workers
    slow_start = fault == "slow-start"
    workers = options.set.get("num_workers", options.workers)
    keep = workers > 0 and not slow_start
    usual = {"batch_size": options.batch_size, "num_workers": workers, "persistent_workers": keep}
    loader = DataLoader(
        photos,
        sampler=torch.utils.data.RandomSampler(photos, num_samples=512 if slow_start else None),
        collate_fn=Collate(fault, fault_at),
        pin_memory=device == "cuda",
        worker_init_fn=open_catalogue if slow_start else None,
        **usual | options.set,
    )
    model = make_model(len(photos.classes)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    print(f"Training on {device}. Watch with: dltop --pid {os.getpid()}", flush=True)
    kept, began = [], time.perf_counter()
    batches = (batch for _ in itertools.count() for batch in loader)
    for step, (images, labels) in enumerate(itertools.islice(batches, options.steps), 1):
        loss = nn.functional.cross_entropy(model(images.to(device, non_blocking=True)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if fault == "keep-batches":
            kept.append(labels)
        if fault == "main-stall" and time.time() >= fault_at:
            threading.Event().wait()
        if fault == "slow-upload" and time.time() >= fault_at:
            upload_checkpoint()
            fault = None
        if step % 50 == 0:
            print(
                f"step {step}  loss {loss.item():.3f}  {50 / (time.perf_counter() - began):.2f} batches/s", flush=True
            )
            began = time.perf_counter()


if __name__ == "__main__":
    main()
