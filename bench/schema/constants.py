"""The names of tasks, protocols and dataset families."""

from typing import Literal, get_args

Task = Literal["classification", "segmentation"]
TASKS: tuple[Task, ...] = get_args(Task)
PROTOCOLS = ("one-pass", "multi-pass")  # the first is the default

# A family comprises a clean dataset and its corrupted versions. Methods declare defaults per family.
DATASET_FAMILIES = (
    *("mnist-demo", "mnist", "cifar10", "cifar100", "tiny-imagenet", "imagenet", "visda", "kather", "folder"),
    *("fine-grained", "domainnet-126", "office-home"),
    *("mri", "visda-s", "masks"),  # segmentation
)
# The datasets for which a method may declare other defaults than for the rest of their family.
DATASET_NAMES = (
    *("imagenet-c", "imagenet-a", "imagenet-r", "imagenet-v2", "imagenet-sketch"),
    *("caltech101", "dtd", "eurosat", "fgvc-aircraft", "flowers102", "food101", "oxford-pets", "stanford-cars"),
    *("sun397", "ucf101"),
)

CLEAN = "clean"  # the corruption name of uncorrupted images
