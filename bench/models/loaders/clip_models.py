"""Load a model of the optional open_clip package as a zero-shot classifier of a dataset's classes."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.data.base import DatasetMetadata, Preprocess
from bench.models.catalog import CLIP_PREFIX, check_task
from bench.models.clip.class_names import get_prompt_names
from bench.models.clip.image_tower import ZeroShotClassifier
from bench.models.clip.templates import load_templates
from bench.models.clip.text_tower import TextTower
from bench.models.components import ModelComponents, Normalization
from bench.models.downloads import intercept_downloads
from bench.utils.errors import BenchError, make_unknown_name_error

HUB_PREFIX, DIRECTORY_PREFIX = "hf-hub:", "local-dir:"


def load_clip_model(spec: str, template_set: str, metadata: DatasetMetadata) -> ModelComponents:
    """Load both towers. The classifier is zero until `load_source_model` sets it.

    Args:
        spec: `clip:NAME` for a model of OpenAI's, `clip:hf-hub:REPOSITORY` or `clip:local-dir:DIRECTORY`.
        template_set: The argument of `load_templates`.
        metadata: The metadata of the dataset whose classes the prompts name.
    """
    if find_spec("open_clip") is None:
        raise BenchError(f"{spec} needs the open_clip package: pip install 'ttabench[clip]'")
    import open_clip
    import timm

    check_task(spec, metadata)
    name, templates = spec.removeprefix(CLIP_PREFIX), load_templates(template_set)
    class_names, source = get_prompt_names(metadata.class_names or metadata.classes), _resolve_source(name)
    try:
        with intercept_downloads(spec):
            clip: Any = open_clip.create_model(source, require_pretrained=True, force_patch_dropout=0.0).eval()
            model_config = open_clip.get_model_config(source)
            tokenizer = open_clip.get_tokenizer(source, **_get_tokenizer_options(model_config))
    except Exception as error:  # The hub client, its HTTP library and open_clip each have their own exception types.
        raise BenchError(
            f"Cannot load {spec}: {error}\nPass a repository or directory with open_clip_config.json and the weights. "
            "Without network access, copy the Hugging Face cache (HF_HOME) from another machine."
        ) from error
    config = [model_config, open_clip.__version__, timm.__version__]
    settings = open_clip.get_model_preprocess_cfg(clip)
    _check_model_is_supported(spec, clip, settings)
    network = ZeroShotClassifier(clip.visual, clip.embed_dim, len(class_names), config)
    del clip.visual
    text_tower = TextTower(clip, tokenizer, class_names, templates, config)
    text_tower.check_prompt_lengths()
    prompts = f"{len(templates)} prompts per class" if templates[1:] else "one prompt per class"
    is_directory = source.startswith(DIRECTORY_PREFIX)
    return ModelComponents(
        name=CLIP_PREFIX + Path(source.removeprefix(DIRECTORY_PREFIX)).name if is_directory else spec,
        architecture=spec,
        network=network,
        text_tower=text_tower,
        preprocess=Preprocess(
            _get_edge_lengths(settings)[0], 1.0, settings["interpolation"], stretch=settings["resize_mode"] == "squash"
        ),
        normalization=Normalization(tuple(settings["mean"]), tuple(settings["std"])),
        classes=metadata.classes,
        note=f'CLIP classifies with {prompts}, such as "{text_tower.fill_template(templates[0])[0]}"',
        code=config,
    )


def _resolve_source(name: str) -> str:
    """Return the name under which open_clip loads the weights together with their own configuration."""
    import open_clip

    if name.startswith(HUB_PREFIX):
        return name
    if name.startswith(DIRECTORY_PREFIX):
        return f"{DIRECTORY_PREFIX}{Path(name.removeprefix(DIRECTORY_PREFIX)).expanduser().resolve()}"
    names = [name for name in open_clip.list_pretrained_models_by_tag("openai") if not name.endswith("-quickgelu")]
    if name not in names:
        error = make_unknown_name_error("CLIP model of OpenAI's", name, names)
        raise BenchError(f"{error} For any other model, write {CLIP_PREFIX}{HUB_PREFIX}REPOSITORY.")
    # The repository's configuration has QuickGELU, with which these were trained. That of the plain name has GELU.
    return HUB_PREFIX + open_clip.get_pretrained_cfg(name, "openai")["hf_hub"].rstrip("/")


def _get_tokenizer_options(model_config: dict[str, Any]) -> dict[str, Any]:
    """Return the options that stop transformers from requesting a config.json from timm's tokenizer repositories.

    They have none, and behind a mirror transformers reports the missing file as a failed connection.
    """
    if not model_config.get("text_cfg", {}).get("hf_tokenizer_name", "").startswith("timm/"):
        return {}
    from transformers import PreTrainedConfig

    return {"config": PreTrainedConfig()}


def _get_edge_lengths(settings: dict[str, Any]) -> tuple[int, ...]:
    return (settings["size"],) if isinstance(settings["size"], int) else tuple(settings["size"])


def _check_model_is_supported(spec: str, clip: Any, settings: dict[str, Any]) -> None:
    import open_clip

    if type(clip) not in (open_clip.CLIP, open_clip.CustomTextCLIP):
        raise BenchError(f"{spec} is a {type(clip).__name__}. Use a model with an image tower and a text tower only.")
    if len(set(_get_edge_lengths(settings))) > 1 or settings["resize_mode"] not in ("shortest", "squash"):
        raise BenchError(
            f"{spec} has size={settings['size']} and resize_mode={settings['resize_mode']}. Use a model that crops or "
            "stretches its images to a square."
        )
