"""The benchmark's workloads and their sizes."""

from dataclasses import dataclass
from math import ceil

TIMM_MODELS = {"vit-b16": "timm:vit_base_patch16_224"}


@dataclass(frozen=True)
class Size:
    """The amount of work in one timed run."""

    image_count: int  # per cell of ttabench's sweep
    cell_count: int  # or the number of epochs, for training
    baseline_image_count: int  # The baseline's time per image does not depend on the length of its run.


@dataclass(frozen=True)
class Workload:
    """One row of the benchmark: a method on a model, with its size on a CPU and on a GPU."""

    method: str  # or "train", which trains with the jt recipe
    model: str
    batch_size: int | None  # None for a method that adapts to one image at a time
    cpu: Size
    gpu: Size
    recipe: str = "natural"
    dataset: str = "cifar10-c"

    @property
    def name(self) -> str:
        """The row's label, which the command's patterns match."""
        return f"{self.method}/{self.model}"

    @property
    def architecture(self) -> str:
        """The name from which the network is built."""
        return TIMM_MODELS.get(self.model, self.model)

    def get_size(self, device_type: str, scale: float) -> Size:
        """Return the size on `device_type`, with the fraction `scale` of the images, rounded up to whole batches."""
        size, batch_size = self.cpu if device_type == "cpu" else self.gpu, self.batch_size or 1
        image_count, baseline_image_count = (
            min(count, ceil(count * scale / batch_size) * batch_size)
            for count in (size.image_count, size.baseline_image_count)
        )
        return Size(image_count, size.cell_count, baseline_image_count)

    @property
    def checkpoint_name(self) -> str:
        """The file name of the untrained weights."""
        return f"{self.model}-{self.recipe}.safetensors"


WORKLOADS = [
    Workload("ttt", "resnet26", None, Size(16, 1, 16), Size(2_000, 1, 8), "jt"),
    Workload("ttcp", "resnet26", None, Size(192, 1, 30), Size(10_000, 3, 12), "jt"),
    Workload("ttcp++", "resnet26", None, Size(192, 1, 30), Size(10_000, 3, 12), "ttcp++"),
    Workload("ttt-online", "resnet26", None, Size(50, 20, 50), Size(500, 20, 60), "jt"),
    Workload("tesla", "resnet20", 128, Size(1_280, 1, 1_280), Size(10_000, 4, 512)),
    Workload("tesla", "resnet50-cifar", 128, Size(128, 1, 128), Size(10_000, 1, 512)),
    *(
        Workload(method, model, 200, Size(cpu_count, 1, baseline_count), Size(10_000, gpu_cells, 10_000))
        for model, cpu_count, baseline_count, gpu_cells in (
            ("resnet20", 10_000, 4_000, 10),
            ("wrn40-2", 10_000, 2_000, 10),
            ("wrn28-10", 600, 200, 5),
        )
        for method in ("natural", "bn", "tent")
    ),
    *(
        Workload(method, "resnet50", 64, Size(320, 1, 320), Size(5_000, 2, 5_000), dataset="imagenet-c")
        for method in ("natural", "bn", "tent")
    ),
    *(
        Workload(method, "vit-b16", 64, Size(64, 1, 64), Size(5_000, 2, 2_560), dataset="imagenet-c")
        for method in ("natural", "tent")
    ),
    *(
        Workload(method, "wrn40-2", 200, Size(400, 1, 400), Size(10_000, 2, 1_000))
        for method in ("roid", "cmf", "lame", "rpl")  # Their cost does not depend on the model's confidence.
    ),
    Workload("train", "resnet26", 128, Size(1_280, 2, 1_280), Size(50_000, 2, 5_120), "jt", "cifar10"),
]
