"""The `Model` that a method receives."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from bench.data.base import Preprocess
from bench.kernels import BATCH_NORM_TYPES, run_layers
from bench.models.outputs import OutputFormat
from bench.models.vision_transformer import find_attention_weights, find_vit_layers
from bench.utils.errors import ContractError

if TYPE_CHECKING:
    from bench.models.clip.text_tower import TextTower

NORM_TYPES = (*BATCH_NORM_TYPES, nn.GroupNorm, nn.LayerNorm)
_KNOWN_OUTPUTS = ContextVar[tuple[Tensor, Tensor, Tensor, Tensor] | None]("known_outputs", default=None)


class Model(nn.Module):
    """A network with its input normalization. It maps images in [0, 1] to fp32 logits.

    A network with a rotation branch has three submodules: `trunk`, and `classifier` and `rotation`, which both take
    the trunk's output.

    Args:
        network: The module that maps normalized images to logits.
        preprocess: The input size, crop, interpolation and channel count that the network expects.
        mean: The normalization mean: one value, or one per channel.
        std: The normalization standard deviation: one value, or one per channel.
        head: The name of the network's last linear layer.
        autoencoder: The module that `reconstruct` applies.
        projection: A module that maps features to the embedding space of a contrastive loss.
        text_tower: The text side of a CLIP model, whose `network` is a `ZeroShotClassifier`.
        outputs: The index of the network's logit for each dataset class. None selects all logits in order.
        channels_last: Whether the network receives its input in the channels-last memory format.
    """

    mean: Tensor
    std: Tensor
    outputs: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        *,
        preprocess: Preprocess,
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
        head: str | None = None,
        autoencoder: nn.Module | None = None,
        projection: nn.Module | None = None,
        text_tower: TextTower | None = None,
        outputs: Sequence[int] | None = None,
        channels_last: bool = True,
    ) -> None:
        super().__init__()
        self.network = network
        self.autoencoder = autoencoder
        self.projection = projection
        self.text_tower = text_tower
        self.preprocess = preprocess
        self.head_name = head
        self.channels_last = channels_last
        self.output_format = OutputFormat()
        self.precision = "fp32"
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("outputs", None if outputs is None else torch.tensor(outputs))

    def get_capabilities(self) -> set[str]:
        """Return the values of a method's `needs` that this model satisfies."""
        layers = list(self.network.modules())
        branches = (getattr(self.network, name, None) for name in ("trunk", "classifier", "rotation"))
        capabilities = {
            "batchnorm": any(isinstance(layer, BATCH_NORM_TYPES) for layer in layers),
            "norm": any(isinstance(layer, NORM_TYPES) and layer.weight is not None for layer in layers),
            "features": self.head_name is not None,
            "attention": bool(find_attention_weights(self.network)),
            "class-token": find_vit_layers(self.network) is not None,
            "rotation": all(isinstance(branch, nn.Module) for branch in branches),
            "autoencoder": self.autoencoder is not None,
            "projection": self.projection is not None,
            "text": self.text_tower is not None,
            "prompt": self.text_tower is not None and self.text_tower.has_tunable_context,
        }
        return {need for need, is_satisfied in capabilities.items() if is_satisfied}

    def forward(self, images: Tensor) -> Tensor:
        """Return one logit per dataset class for `images`, a batch of shape (N, C, H, W) in [0, 1]."""
        if outputs := _find_known_outputs(images):
            return outputs[0]
        with self._autocast():
            logits = self.output_format.run_module(self.network, self.normalize(images))
            return self._select_class_logits(logits, images.shape[2:])

    @property
    def head(self) -> nn.Module:
        """The last linear layer. Requires the need `features`."""
        return self._require_submodule(self.head_name, "features")

    @property
    def class_weights(self) -> Tensor:
        """The weights of `head`, with one row per dataset class. Requires the need `features`."""
        return self._select_class_logits(cast("Tensor", self.head.weight).flatten(1).T).T.contiguous()

    def classify_features(self, features: Tensor) -> Tensor:
        """Return one logit per dataset class for `features`, the input of `head`. Requires the need `features`."""
        return self._select_class_logits(self.head(features))

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the flattened input of `head`, from one forward pass on `images`."""
        if outputs := _find_known_outputs(images):
            return outputs
        with record_layer_inputs([self.head]) as calls:
            logits = self(images)
        return logits, calls[-1][1][: len(images)].flatten(1).float()

    def features(self, images: Tensor) -> Tensor:
        """Return the flattened input of `head` for `images`."""
        return self.logits_and_features(images)[1]

    @property
    def text(self) -> TextTower:
        """The text tower with the class names and their features. Requires the need `text`."""
        if self.text_tower is None:
            raise _make_missing_need_error("text")
        return self.text_tower

    def embed_images(self, images: Tensor) -> Tensor:
        """Return the image tower's output, of which `features` is the unit vector. Requires the need `text`."""
        with self._autocast():
            return run_layers(self._require_submodule("visual", "text"), self.normalize(images)).float()

    @property
    def trunk(self) -> nn.Module:
        """The layers that the classifier and the rotation branch share. Requires the need `rotation`."""
        return self._require_submodule("trunk", "rotation")

    @property
    def rotation(self) -> nn.Module:
        """The rotation branch. Requires the need `rotation`."""
        return self._require_submodule("rotation", "rotation")

    def encode(self, images: Tensor) -> Tensor:
        """Return the trunk's output for `images`, which is the input of `classify` and `predict_rotation`."""
        with self._autocast():
            return self.output_format.run_module(self.trunk, self.normalize(images))

    def classify(self, encoded: Tensor) -> Tensor:
        """Return the class logits for `encoded`, an output of `encode`."""
        with self._autocast():
            classifier = self._require_submodule("classifier", "rotation")
            return self._select_class_logits(self.output_format.run_module(classifier, encoded))

    def predict_rotation(self, encoded: Tensor) -> Tensor:
        """Return the logits of 0 to 3 counterclockwise 90° rotations for `encoded`, an output of `encode`."""
        with self._autocast():
            return self.output_format.run_module(self.rotation, encoded).float()

    @torch.no_grad()
    def reconstruct(self, images: Tensor) -> Tensor:
        """Return the frozen autoencoder's reconstruction of `images`, in [0, 1]. Requires the need `autoencoder`."""
        if self.autoencoder is None:
            raise _make_missing_need_error("autoencoder")
        # Always use fp32: in bf16, rounding decides between nearly equidistant codes and changes whole patches.
        return run_layers(self.autoencoder, self._apply_memory_format(images))

    def _require_submodule(self, name: str | None, need: str) -> nn.Module:
        try:
            return self.network.get_submodule(name if name is not None else "?")
        except AttributeError:
            raise _make_missing_need_error(need) from None

    def _autocast(self) -> AbstractContextManager[object]:
        if self.precision == "fp32":
            return nullcontext()
        # The autocast cache would return stale weights after an optimizer step.
        return torch.autocast(self.mean.device.type, torch.bfloat16, cache_enabled=False)

    def normalize(self, images: Tensor) -> Tensor:
        """Return the input of `network` for `images` in [0, 1]."""
        return self._apply_memory_format((images - self.mean) / self.std)

    def _apply_memory_format(self, images: Tensor) -> Tensor:
        # Permutations produce the channels-last format, because vmap does not support `memory_format`.
        return images.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else images.contiguous()

    def _select_class_logits(self, logits: Tensor, image_shape: torch.Size | None = None) -> Tensor:
        logits = self.output_format.convert_logits(logits, image_shape).float()
        return logits if self.outputs is None else logits.index_select(1, self.outputs)


@contextmanager
def provide_outputs(images: Tensor, logits: Tensor, features: Tensor) -> Iterator[None]:
    """Make every `Model` return these outputs for the unmodified tensor `images`, unless a gradient is needed."""
    token = _KNOWN_OUTPUTS.set((images, images.clone(), logits, features))
    try:
        yield
    finally:
        _KNOWN_OUTPUTS.reset(token)


def _find_known_outputs(images: Tensor) -> tuple[Tensor, Tensor] | None:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or (known_outputs := _KNOWN_OUTPUTS.get()) is None:
        return None
    known_images, original_images, logits, features = known_outputs
    is_known = images is known_images and torch.equal(images, original_images)
    return (logits.clone(), features.clone()) if is_known else None


def _make_missing_need_error(need: str) -> ContractError:
    return ContractError(f'This model offers no {need}. Declare it with @bench.method(..., needs=["{need}"]).')


@contextmanager
def record_layer_inputs(layers: Sequence[nn.Module]) -> Iterator[list[tuple[nn.Module, Tensor]]]:
    """Yield a list that receives (layer, input) for each call of one of `layers`, in call order."""
    calls: list[tuple[nn.Module, Tensor]] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, args: calls.append((module, args[0]))))
        yield calls
