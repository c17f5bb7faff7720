import pytest

from dltop.collect.profile.shares import stages_of
from dltop.record.documents import Spot
from dltop.stacks.origins import package_of
from dltop.stacks.stages import Call, find

SITE = "/env/lib/python3.11/site-packages"
FETCH = Call(f"{SITE}/torch/utils/data/_utils/fetch.py", 5, "fetch")
MODULE = Call(f"{SITE}/torch/nn/modules/module.py", 5, "_call_impl")
FOLDER = Call(f"{SITE}/torchvision/datasets/folder.py", 5, "__getitem__", "ImageFolder")
COMPOSE = Call(f"{SITE}/torchvision/transforms/transforms.py", 5, "__call__", "Compose")
ELASTIC = Call(f"{SITE}/torchvision/transforms/v2/_transform.py", 5, "forward", "ElasticTransform")
PILLOW = Call(f"{SITE}/PIL/Image.py", 5, "convert")
MAPPING = Call(f"{SITE}/webdataset/filters.py", 5, "_map", yields=True)


def own(function, owner=None, yields=False):
    return Call("/code/data.py", 7, function, owner, yields)


DATASET = own("__getitem__", "Photos")
STACKS = {
    "ElasticTransform": [FOLDER, COMPOSE, MODULE, ELASTIC, PILLOW],
    "pil_loader": [
        FOLDER,
        *(FOLDER._replace(function=f, owner=None) for f in ("default_loader", "pil_loader")),
        PILLOW,
    ],
    "Warp": [DATASET, own("augment"), own("__call__", "TwoCrops"), COMPOSE, own("__call__", "Warp"), PILLOW],
    "Crop": [DATASET, own("augment"), own("__call__", "Crop")],
    "Elastic": [DATASET, COMPOSE, own("__call__", "Elastic"), ELASTIC._replace(owner="Elastic"), PILLOW],
    "Standardize": [DATASET, COMPOSE, own("__call__", "Standardize"), PILLOW],
    "Flip": [DATASET, own("__call__", "Pipeline"), MODULE, own("forward", "Flip")],
    "Blur": [
        DATASET,
        Call(f"{SITE}/torch/nn/modules/container.py", 5, "forward", "Sequential"),
        own("forward", "Blur"),
    ],
    "Encoder": [
        DATASET,
        own("forward", "Encoder"),
        MODULE,
        Call(f"{SITE}/torch/nn/modules/linear.py", 5, "forward", "Linear"),
    ],
    "convert": [DATASET, FOLDER, PILLOW],
    "Photos.__getitem__": [DATASET, own("<listcomp>")],
    "download": [
        DATASET,
        own("download"),
        Call(f"{SITE}/requests/api.py", 5, "get"),
        Call(f"{SITE}/urllib3/retry.py", 5, "__call__", "Retry"),
    ],
    "DataFrame.__getitem__": [DATASET, Call(f"{SITE}/pandas/core/frame.py", 5, "__getitem__", "DataFrame"), PILLOW],
    "resize": [MAPPING, MAPPING, own("resize"), PILLOW],
    "tar_file_iterator": [
        MAPPING,
        MAPPING._replace(function="tar_file_iterator"),
        Call("/usr/lib/python3.11/tarfile.py", 5, "read"),
    ],
    "read_lines": [own("__iter__", "Text", True), own("shuffled", yields=True), own("read_lines", yields=True)],
}


@pytest.mark.parametrize("stage", STACKS)
def test_the_stage_is_the_call_that_a_user_would_recognise(stage):
    assert find([FETCH, *STACKS[stage]], collating=False).stage == stage


def test_a_library_comes_with_its_package_and_the_users_line():
    found = find([FETCH, DATASET, COMPOSE, MODULE, ELASTIC, PILLOW], collating=False)
    assert (found.package, found.at, found.calling) == ("torchvision", DATASET, "ElasticTransform")


@pytest.mark.parametrize(
    ("file", "package"),
    [
        ("/code/torchlike/data.py", None),
        ("<ipython-input-3>", None),
        (f"{SITE}/six.py", "six"),
        ("/usr/lib/python3.11/json/decoder.py", "json"),
        ("<frozen os>", "os"),
        ("/home/ada/torch/optim/mine.py", None),
    ],
)
def test_whose_code_a_file_is(file, package):
    assert package_of(file) == package


def test_torch_that_was_built_from_source_is_known_by_what_its_folder_holds(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/torch_version.py").touch()
    assert package_of(f"{tmp_path}/torch/serialization.py") == "torch"


def test_a_function_that_is_all_of_the_fetch_gives_way_to_those_that_it_calls():
    wrapped = [Spot("get", inner="decode", recent=60), Spot("get", inner="crop", recent=35), Spot("collate", recent=5)]
    assert [stage.name for stage in stages_of(wrapped)] == ["decode", "crop", "collate"]
    assert [stage.name for stage in stages_of([*wrapped, Spot("read", recent=50)])] == ["get", "read", "collate"]


def test_a_few_samples_give_no_shares():
    assert stages_of([Spot("read", recent=4)]) == ()
