"""Sound jobs that really train, validate on one rank, save and compile: `real_training.py NAME`."""

import itertools
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

# Stands for the GPU's part of a step, so that several of these jobs fit on two cores.
KERNELS_S = 0.2


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(128, 10))


def photos(count, side=16):
    return TensorDataset(torch.rand(count, 3, side, side), torch.randint(10, (count,)))


def loader(count, side=16):
    return DataLoader(photos(count, side), 8, shuffle=True, num_workers=1, persistent_workers=True)


def straggle():
    """STRAGGLER names a rank whose step is longer."""
    if dist.is_initialized() and os.environ.get("STRAGGLER") == str(dist.get_rank()):
        time.sleep(2 * KERNELS_S)


def epoch(model, optimizer, batches):
    for images, labels in batches:
        straggle()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        time.sleep(KERNELS_S)


def ddp():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(network())
    optimizer, batches, held_out = torch.optim.AdamW(model.parameters()), loader(1200), loader(1600)
    while True:
        epoch(model, optimizer, batches)
        if dist.get_rank() == 0:
            with torch.no_grad():
                for images, _ in held_out:
                    model.module(images), time.sleep(KERNELS_S)
            with tempfile.TemporaryFile() as file:
                torch.save(model.state_dict(), file)
        dist.barrier()


def fsdp():
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer, batches = torch.optim.AdamW(model.parameters()), loader(1200)
    while True:
        epoch(model, optimizer, batches)
        checkpoint.save(model.state_dict(), checkpoint_id=os.path.join(tempfile.gettempdir(), "sharded"))


def compiled():
    model = network()
    step, optimizer = torch.compile(model, dynamic=False), torch.optim.AdamW(model.parameters())
    for side in itertools.cycle((16, 20, 24, 28)):  # each new size compiles again
        epoch(step, optimizer, loader(1200, side))


def lightning():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            straggle()
            time.sleep(KERNELS_S)
            return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=-1, logger=False)
    trainer.fit(Classifier(), loader(2400), loader(800))


def dispatched():
    """accelerate has only rank 0 load a stream, and sends the others their parts."""
    from accelerate import Accelerator

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(photos(2400))

    model = network()
    prepared = Accelerator(cpu=True).prepare(model, torch.optim.AdamW(model.parameters()), DataLoader(Stream(), 8))
    while True:
        epoch(*prepared)


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]]()
