"""Short jobs that feed wrong data, and their sound look-alikes: `wrong_data.py FOLDER NAME...`.

Each runs in a fork of this process, which spares importing torch again, and leaves its run files in FOLDER/NAME.
"""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import mmap
import multiprocessing
import os
import random
import sys
import threading
import time
import types
import zipfile

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

ROWS = torch.rand(192, 4, generator=torch.Generator().manual_seed(1))
CASES = {}  # the function, its ranks, and the code and words that are expected


def case(code=None, *words, ranks=1, each=(None,)):
    def register(function):
        for value in each:
            name = function.__name__ if value is None else f"{function.__name__}-{value}"
            CASES[name] = function if value is None else functools.partial(function, value), ranks, code, words
        return function

    return register


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        info = get_worker_info()
        return iter(self.make(*((info.id, info.num_workers) if info else (0, 1))))


class Rows(Dataset):
    def __init__(self, get, **held):
        self.get = get
        vars(self).update(held)

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return self.get(self, index)


def train(loader, epochs=1, model=None, before=lambda epoch: None):
    model = model or torch.nn.Linear(4, 1)
    for epoch in range(epochs):
        before(epoch)
        for batch in loader:
            model(batch if getattr(batch, "shape", ())[1:] == (4,) else ROWS[:2]).sum().backward()


def in_workers(dataset, workers=2, epochs=1, **options):
    train(DataLoader(dataset, 8, num_workers=workers, **options), epochs)


# duplicate-data, in one process


@dataclasses.dataclass
class Example:
    tokens: torch.Tensor
    text: list


FORMS = {
    "tensors": torch.stack,
    "arrays": lambda rows: {"x": np.stack(rows).T, "id": [str(row) for row in rows]},
    "slices": lambda rows: Example(torch.stack(rows).repeat(1, 900)[:, 1:], [b"text"] * 500),
}


@case("duplicate-data", "all 3 workers", "67%", "get_worker_info", each=FORMS)
def unsplit_stream(form):
    in_workers(Stream(lambda worker, workers: ROWS), 3, collate_fn=FORMS[form])


@case("duplicate-data", each=["DeepFakeDataset"])
def the_datasets_name_excuses_nothing(name):
    in_workers(type(name, (Stream,), {})(lambda worker, workers: ROWS))


@case("duplicate-data", "3 workers", each=["spawn"])
def unsplit_stream_under(method):
    in_workers(torch.utils.data.datapipes.iter.IterableWrapper(range(96)), 3, multiprocessing_context=method)


@case("duplicate-data", "50%")
def unsplit_stream_of_two_batches():
    in_workers(Stream(lambda worker, workers: ROWS[:12]), epochs=3, persistent_workers=True)


@case("duplicate-data", "2 of 3 workers", "33%")
def stream_split_in_two_for_three():
    in_workers(Stream(lambda worker, workers: ROWS[worker % 2 :: 2]), 3)


@case("duplicate-data", "same first batch", "95%", each=[0, 1])
def first_batch_for_ever(workers):
    loader, model = DataLoader(ROWS, 8, num_workers=workers), torch.nn.Linear(4, 1)
    for _ in range(20):
        model(next(iter(loader))).sum().backward()


SOUND_STREAMS = {
    "split": lambda worker, workers: ROWS[worker::workers],
    "constant": lambda worker, workers: torch.ones(192, 4),
    "a pool of two batches": lambda worker, workers: ROWS[:16].repeat(12, 1),
    "sparse": lambda worker, workers: ((torch.eye(1, 99_999).roll(5 + worker), n) for n in range(96)),
    "the same labels": lambda worker, workers: zip(ROWS[worker::workers], itertools.count()),
    "the same beginning": lambda worker, workers: [*ROWS[:32], *ROWS[32 + worker :: workers]],
}


@case(each=SOUND_STREAMS)
def stream(kind):
    in_workers(Stream(SOUND_STREAMS[kind]))


@case()
def same_labels_beside_what_cannot_be_read():
    in_workers(Stream(lambda worker, workers: range(96)), collate_fn=lambda labels: (labels, range(os.getpid())))


@case(each=["shuffled", "constant", "the whole dataset"])
def new_iterator_for_each_batch(kind):
    rows = torch.ones(192, 4) if kind == "constant" else ROWS
    loader, model = DataLoader(rows, 192 if "whole" in kind else 8, shuffle=kind == "shuffled"), torch.nn.Linear(4, 1)
    for _ in range(20):
        model(next(iter(loader))).sum().backward()


@case()
def a_fixed_batch_for_pictures():
    pictures = DataLoader(list(ROWS), 8)
    train(DataLoader(ROWS, 8, shuffle=True), 12, before=lambda epoch: next(iter(pictures)))


# duplicate-data, among ranks


def replica(group=None):
    return DistributedDataParallel(torch.nn.Linear(4, 1), process_group=group)


@case("duplicate-data", "ranks 0, 1", "50%", "DistributedSampler", ranks=2, each=[0, 2])
def no_distributed_sampler(workers):
    torch.manual_seed(0)
    model = replica()
    train(DataLoader(ROWS, 8, shuffle=True, num_workers=workers), 2, model)


@case("duplicate-data", "ranks 0, 1", "each rank its own part", ranks=2)
def stream_split_only_by_worker():
    train(DataLoader(Stream(SOUND_STREAMS["split"]), 8, num_workers=2), 1, replica())


@case("duplicate-data", "FSDP", ranks=2)
def sharded_model_and_unsharded_data():
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    train(DataLoader(ROWS, 8), 1, fully_shard(torch.nn.Linear(4, 1), mesh=mesh))


@case(ranks=2)
def each_rank_holds_its_own_shard():
    train(DataLoader(ROWS[dist.get_rank() :: 2], 8), 2, replica())


@case(ranks=2)
def one_model_split_over_ranks():
    train(DataLoader(ROWS, 8), 2)


@case(ranks=4)
def replicas_of_a_split_model():
    groups, rank = [dist.new_group([0, 2]), dist.new_group([1, 3])], dist.get_rank()
    train(DataLoader(ROWS[rank // 2 :: 2], 8), 1, replica(groups[rank % 2]))


@case("duplicate-data", "unless each keeps its own part", ranks=2)
def each_rank_keeps_its_part_of_a_batch():
    model, rank = replica(), dist.get_rank()
    for batch in DataLoader(ROWS, 8):
        model(batch[rank::2]).sum().backward()


@case(ranks=2, each=["no_grad", "autograd left on"])
def every_rank_validates_on_everything(kind):
    model, sampler = replica(), DistributedSampler(ROWS)
    loader, held_out = DataLoader(ROWS, 8, sampler=sampler), DataLoader(list(ROWS), 4)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        train(loader, 1, model)
        with torch.no_grad() if kind == "no_grad" else contextlib.nullcontext():
            for batch in held_out:
                model.module(batch)


@case(ranks=2)
def shards_change_hands_and_one_rank_peeks():
    model, rank, epoch = replica(), dist.get_rank(), [0]
    loader = DataLoader(Stream(lambda worker, workers: ROWS[(rank + epoch[0]) % 2 :: 2]), 8)
    if rank == 0:
        next(iter(loader))
    train(loader, 4, model, before=lambda number: epoch.insert(0, number))


@case(ranks=2)
def indices_into_each_ranks_own_rows():
    model, mine = replica(), ROWS + dist.get_rank()
    for indices in DataLoader(range(len(mine)), 8):
        model(mine[indices]).sum().backward()


@case("duplicate-data", "ranks 0, 1", ranks=2)
def the_rank_is_used_for_other_things():
    model, rank, logs = replica(), dist.get_rank(), [[], []]
    for step, batch in enumerate(DataLoader(ROWS, 8)):
        logs[rank].append(step)
        model(batch).sum().backward()


# same-order


@case()
def a_sweep_of_one_epoch_a_trial():
    def new_trial(number):
        torch.manual_seed(0)
        torch.optim.SGD(torch.nn.Linear(4, 1).parameters(), 0.1)

    train(DataLoader(ROWS, 8, shuffle=True), 3, before=new_trial)


@case()
def the_largest_batch_always_comes_first():
    seeds = itertools.count()

    class ShuffledBuckets:
        def __iter__(self):
            batches = np.arange(len(ROWS))[::-1].reshape(-1, 16).tolist()
            return iter(batches[:1] + random.Random(next(seeds)).sample(batches[1:], 11))

    train(DataLoader(ROWS, batch_sampler=ShuffledBuckets()), 2)


@case("same-order", "DistributedSampler", "set_epoch", each=["0", "2", "persistent"])
def set_epoch_is_never_called(workers):
    options = (
        {"num_workers": 1, "persistent_workers": True} if workers == "persistent" else {"num_workers": int(workers)}
    )
    train(DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 2, 0), **options), 2)


@case("same-order", "RandomSampler", "Seed once")
def seeded_in_each_epoch():
    train(DataLoader(ROWS, 1, shuffle=True), 3, before=lambda epoch: torch.manual_seed(0))


@case()
def an_epoch_is_peeked_at_trained_on_and_evaluated():
    sampler = DistributedSampler(ROWS, 2, 0)
    loader = DataLoader(ROWS, 8, sampler=sampler, num_workers=1)
    for _ in range(2):
        next(iter(loader))
    sum(1 for _ in loader)
    train(loader, 1, before=sampler.set_epoch)
    sum(1 for _ in loader)


@case(each=["in order", "shuffle=False"])
def a_fixed_order_by_choice(kind):
    train(DataLoader(ROWS, 8, sampler=None if kind == "in order" else DistributedSampler(ROWS, 2, 0, shuffle=False)), 3)


@case()
def validation_never_gets_set_epoch():
    loader, held_out = (
        DataLoader(ROWS, 8, shuffle=True),
        DataLoader(list(ROWS), 8, sampler=DistributedSampler(ROWS, 2, 0)),
    )
    for _ in range(4):
        train(loader)
        for _ in held_out:
            pass


@case()
def a_new_sampler_for_each_chunk():
    for number in range(4):
        chunk = torch.utils.data.TensorDataset(ROWS + number)
        train(DataLoader(chunk, 8, sampler=DistributedSampler(chunk, 2, 0)))


# same-randomness

GENERATORS = {
    "Generator": (np.random.default_rng, lambda rng, count: rng.random(count).sum()),
    "RandomState": (np.random.RandomState, lambda rng, count: rng.rand(count).sum()),
    "Random": (random.Random, lambda rng, count: sum(rng.random() for _ in range(count))),
    "torch": (torch.Generator, lambda rng, count: torch.rand(count, generator=rng).sum()),
}
MODULE_RNG = np.random.default_rng(0)


def seed_anew(rng, seed):
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
    else:
        (rng.manual_seed if isinstance(rng, torch.Generator) else rng.seed)(seed % 2**32)


class Jitter:
    """How many numbers it draws depends on the sample."""

    def __init__(self, kind):
        self.rng, self.draw = GENERATORS[kind][0](), GENERATORS[kind][1]

    def __call__(self, index):
        return ROWS[index] + float(self.draw(self.rng, 1 + index))


def jittered(kind, prepare=lambda self, index: None):
    return Rows(lambda self, index: prepare(self, index) or self.transforms[0](index), transforms=[Jitter(kind)])


@case("same-randomness", "all 2 workers", "Rows.transforms[0].rng", "worker_init_fn", each=GENERATORS)
def one_generator(kind):
    in_workers(jittered(kind), shuffle=True)


@case("same-randomness", "Rows.options.jitter.rng")
def a_generator_beside_many_annotations():
    annotations = [{"boxes": [{"corner": [n]} for n in range(20)]} for _ in ROWS]
    options = types.SimpleNamespace(jitter=Jitter("Generator"))
    in_workers(Rows(lambda self, index: self.options.jitter(index), annotations=annotations, options=options))


@case()
def a_thread_draws_from_a_generator_during_the_fork():
    generator, done = torch.Generator(), threading.Event()

    def draw():
        while not done.is_set():
            torch.randn(10**6, generator=generator)

    (thread := threading.Thread(target=draw)).start()
    in_workers(Rows(lambda self, index: index, generator=generator), epochs=3, timeout=20)
    done.set()
    thread.join()


@case("same-randomness", "MODULE_RNG")
def a_modules_generator():
    in_workers(Rows(lambda self, index: MODULE_RNG.normal()))


@case("same-randomness", "numpy.random", "one seed")
def one_seed_for_every_worker():
    in_workers(Rows(lambda self, index: np.random.rand()), worker_init_fn=lambda worker: np.random.seed(42))


@case(each=GENERATORS)
def seeded_for_each_worker(kind):
    def as_advised(worker):
        seed_anew(get_worker_info().dataset.transforms[0].rng, get_worker_info().seed)

    in_workers(jittered(kind), epochs=2, worker_init_fn=as_advised)


@case(each=GENERATORS)
def seeded_for_each_sample(kind):
    in_workers(jittered(kind, lambda self, index: seed_anew(self.transforms[0].rng, index)))


@case(each=["in order", "shuffled"])
def each_sample_has_its_own_part_of_one_stream(order):
    start = np.random.default_rng(0).bit_generator.state

    def read(self, index):
        self.rng.bit_generator.state = start
        self.rng.bit_generator.advance(1000 * index)
        return ROWS[index] + float(self.rng.random())

    in_workers(Rows(read, rng=np.random.default_rng(0)), shuffle=order == "shuffled")


@case(each=GENERATORS)
def seeded_at_first_use(kind):
    def prepare(self, index):
        if not vars(self).setdefault("ready", False):
            seed_anew(self.transforms[0].rng, get_worker_info().seed)
            self.ready = True

    in_workers(jittered(kind, prepare))


@case()
def a_generator_that_is_never_used():
    in_workers(Rows(lambda self, index: random.random() + np.random.rand() + torch.rand(()), spare=Jitter("Generator")))


# shared-file-offset

RECORD = 20_000


def records():
    with open(path := os.environ["DLTOP_DIR"] + ".bin", "wb") as file:
        file.write(os.urandom(RECORD * len(ROWS)))
    return path


def read(file, index):
    file.seek(index * RECORD)
    return len(file.read(RECORD))


@case("shared-file-offset", ".bin was opened before the fork", "Rows.file", "in each worker")
def one_open_file():
    in_workers(Rows(lambda self, index: read(self.file, index), file=open(records(), "rb")), shuffle=True)  # noqa: SIM115


@case("shared-file-offset", ".bin")
def a_descriptor_that_a_library_holds():
    number = [os.open(records(), os.O_RDONLY)]
    falling = Rows(lambda self, index: os.lseek(number[0], (len(ROWS) - index) * RECORD, 0))
    in_workers(falling)


@case("shared-file-offset", ".bin")
def a_stream_reads_on_in_one_file():
    file = open(records(), "rb")  # noqa: SIM115
    in_workers(
        Stream(
            lambda worker, workers: (
                time.sleep(0.001) or read[:8].hex() for read in iter(lambda: file.read(RECORD), b"")
            )
        )
    )


@case("worker-error", ".zip was opened before the fork", "in each worker")
def a_sound_archive_with_bad_checksums():
    with zipfile.ZipFile(path := os.environ["DLTOP_DIR"] + ".zip", "w") as archive:
        for number in range(len(ROWS)):
            archive.writestr(str(number), os.urandom(RECORD))

    def get(self, index):
        with self.archive.open(str(index)) as member:
            return len(member.read(16) + (time.sleep(0.002) or member.read()))

    in_workers(Rows(get, archive=zipfile.ZipFile(path)), epochs=20, shuffle=True)


@case(each=["pread", "a mapping", "a lock", "one worker"])
def a_file_that_is_read_safely(how):
    file, lock = open(records(), "rb", buffering=0), multiprocessing.Lock()  # noqa: SIM115
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

    def in_turn(self, index):
        with lock:
            return read(self.file, index)

    ways = {
        "pread": lambda self, index: len(os.pread(self.file.fileno(), RECORD, index * RECORD)),
        "a mapping": lambda self, index: read(mapped, index),
        "a lock": in_turn,
        "one worker": lambda self, index: read(self.file, index),
    }
    in_workers(Rows(ways[how], file=file), 1 if how == "one worker" else 2, shuffle=True)


@case()
def opened_anew_under_the_same_number():
    def as_advised(worker):
        dataset = get_worker_info().dataset
        with open(dataset.file.name, "rb") as own:
            os.dup2(own.fileno(), dataset.file.fileno())

    dataset = Rows(lambda self, index: read(self.file, index), file=open(records(), "rb"))  # noqa: SIM115
    in_workers(dataset, shuffle=True, worker_init_fn=as_advised)


@case("shared-file-offset", "Rows.file")
def validation_has_the_file_open_too_and_the_epoch_is_shared():
    with open(path := records(), "rb") as file, open(path, "rb"):
        epoch = multiprocessing.Value("i", 0)
        in_workers(Rows(lambda self, index: read(self.file, index), file=file, epoch=epoch), shuffle=True)


@case()
def opened_as_the_manual_says_while_the_trainer_reads_too():
    def get(self, index):
        if self.opened_by != os.getpid():
            self.file, self.opened_by = open(self.path, "rb"), os.getpid()  # noqa: SIM115
        return time.sleep(0.002) or read(self.file, index)

    dataset = Rows(get, path=records(), opened_by=None)
    dataset[0]
    train(zip(DataLoader(dataset, 8, shuffle=True), DataLoader(dataset, 8, num_workers=2), strict=True))


@case()
def opened_once_for_each_worker():
    path = records()
    files = [open(path, "rb") for _ in range(2)]  # noqa: SIM115
    in_workers(Rows(lambda self, i: time.sleep(0.001) or read(self.files[get_worker_info().id], i), files=files))


@case()
def a_thread_of_the_trainer_reads_and_logs():
    upload, log = open(records(), "rb", buffering=0), open(os.environ["DLTOP_DIR"] + ".log", "w+")  # noqa: SIM115

    def send():
        while upload.read(100):
            print("sent", file=log, flush=True)
            time.sleep(0.001)

    threading.Thread(target=send, daemon=True).start()
    in_workers(Rows(lambda self, index: time.sleep(0.003) or index))


def run_rank(name, rank):
    function, ranks, _, _ = CASES[name]
    folder = os.environ["DLTOP_DIR"] = os.path.join(sys.argv[1], name)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=ranks)
    function()
    if ranks > 1:
        dist.barrier()


if __name__ == "__main__":
    import dltop

    dltop.instrument()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "DLTOP_KEEP": "0"}
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # DDP imports it, which takes seconds
    for name in sys.argv[2:]:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=run_rank, args=(name, rank)) for rank in range(CASES[name][1])]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
