"""`patch-prior`: its mixture, its restoration, and other methods on its output."""

import pickle
from functools import partial

import pytest
import torch
from method_runner import build_small_model, draw_uniform, run_method
from skimage import data
from torch import nn
from torch.distributions import MultivariateNormal
from torch.utils.data import TensorDataset

import bench
from bench.api.method import METHODS
from bench.config.sweep_config import build_sweep_config
from bench.executors.worker_payload import pack_definitions
from bench.methods.shared import patch_restoration, patch_sources
from bench.methods.shared.patch_mixture import SCALES, center_patches, fit_mixture
from bench.methods.shared.patch_restoration import PatchGrid, PatchPosterior, Restorer, remove_clipping_bias
from bench.methods.shared.patch_sources import SHIPPED_MIXTURE, load_or_fit_mixture, load_shipped_mixture
from bench.plugins import find_method, load_plugins
from bench.sweep import plan_sweep
from bench.utils.files import hash_text

PHOTO = nn.functional.avg_pool2d(torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None] / 255, 4)
CROPS = PHOTO.unfold(2, 32, 32).unfold(3, 32, 32)[0].flatten(1, 2).transpose(0, 1)[:4]
MIXTURE = load_shipped_mixture()
restore = Restorer(MIXTURE)


def add_noise(images, std=0.08):
    return (images + std * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)


def add_impulses(images):
    draws = draw_uniform(*images.shape)
    return torch.where(draws < 0.03, (draws < 0.015).float(), images)


def compute_error_ratio(restore, clean, noisy):
    return (restore(noisy) - clean).square().mean() / (noisy - clean).square().mean()


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))


def test_shipped_file_is_named_by_its_content():
    assert SHIPPED_MIXTURE.stem.endswith(hash_text(SHIPPED_MIXTURE.read_bytes()))


def test_clean_images_are_unchanged():
    images = CROPS / 2 + 0.25
    assert torch.equal(restore(images), images)


@pytest.mark.parametrize(
    ("corrupt", "max_ratio"), [(add_noise, 0.3), (add_impulses, 0.05), (lambda x: add_noise(x, 0.2 * x), 0.3)]
)
def test_noise_is_reduced(corrupt, max_ratio):
    assert compute_error_ratio(restore, CROPS, corrupt(CROPS)) < max_ratio


@pytest.mark.parametrize("std", [0.03, 0.1])
def test_noise_level_is_inferred(std):
    posterior = PatchPosterior(MIXTURE, add_noise(CROPS / 2 + 0.25, std), padding=0)
    assert posterior.noise_variances.mean(1).sqrt().tolist() == pytest.approx([std] * len(CROPS), rel=0.1)


def test_one_patch_matches_the_dense_gaussian_formulas():
    image = add_noise(CROPS[:1, :, 10:16, 10:16])
    posterior, (patch,) = PatchPosterior(MIXTURE, image, padding=0), center_patches(image)
    components, _ = MIXTURE.select_components(patch[None], 0.08**2)
    eigenvectors = MIXTURE.eigenvectors[components[0]]
    signal = eigenvectors * posterior._signal_variances @ eigenvectors.T
    noise_variance = posterior.noise_variances.item()
    precision = torch.linalg.inv(signal + noise_variance * torch.eye(108))
    noise, _, weights = posterior.sum_estimates()
    torch.testing.assert_close((noise / weights).flatten(), noise_variance * precision @ patch, atol=1e-3, rtol=0)
    # The channel means have infinite variance, so they do not contribute to the precision.
    precision = eigenvectors @ eigenvectors.T @ precision
    residuals, scores = posterior.compute_residuals()
    torch.testing.assert_close(residuals.flatten(), precision @ patch / precision.diag(), atol=1e-3, rtol=0)
    torch.testing.assert_close(scores.flatten(), precision @ patch / precision.diag().sqrt(), atol=1e-2, rtol=0)


def test_selection_matches_the_exact_likelihood():
    patches = center_patches(PatchGrid(CROPS.shape, 0).extract_patches(add_noise(CROPS[:1])))[::4]
    covariances = MIXTURE.eigenvectors[:, None] * MIXTURE.variances[:, :, None] @ MIXTURE.eigenvectors[:, None].mT
    scores = torch.stack(
        [
            MultivariateNormal(torch.zeros(108), covariance + 0.08**2 * torch.eye(108)).log_prob(patches[:, None])
            for covariance in covariances
        ],
        1,
    )
    scores += MIXTURE.log_weights
    selected_scores = scores[torch.arange(len(patches)), *MIXTURE.select_components(patches, 0.08**2)]
    assert (scores.amax((1, 2)) - selected_scores).mean() < 0.1  # in nats; the selection has a lower rank


def test_clipping_bias_is_removed():
    values = torch.tensor([0, 0.05, 0.1, 0.5, 0.9, 1])
    stds, means = torch.std_mean(add_noise(values.expand(20_000, -1), 0.1), 0)
    torch.testing.assert_close(remove_clipping_bias(means, stds), values, atol=0.005, rtol=0)


def test_images_do_not_affect_each_other():
    images = torch.cat([CROPS[:1], add_noise(CROPS[1:2]), add_impulses(CROPS[2:3])])
    torch.testing.assert_close(restore(images), torch.cat([restore(image) for image in images.split(1)]))


@pytest.mark.parametrize(("height", "width"), [(1, 1), (5, 40), (6, 6), (7, 12), (33, 9)])
def test_any_image_size_is_accepted(height, width):
    clean = PHOTO[..., :height, :width]
    ratio = compute_error_ratio(restore, clean, add_noise(clean))
    assert ratio == 1 if min(height, width) < 6 else ratio < 0.6


def test_large_images_are_restored_in_tiles_without_seams(monkeypatch):
    images, pixel_counts = add_noise(PHOTO[..., :67, :90]), []
    whole = restore(images)
    monkeypatch.setattr(patch_restoration, "TILE_SIZE", 48)
    monkeypatch.setattr(
        patch_restoration,
        "PatchPosterior",
        lambda mixture, tiles, padding: (
            pixel_counts.append(tiles[:, 0].numel()) or PatchPosterior(mixture, tiles, padding)
        ),
    )
    differences = (restore(images) - whole).abs()
    assert max(pixel_counts) <= 48**2
    assert max(differences.mean((0, 1, 2)).max(), differences.mean((0, 1, 3)).max()) < 0.01


def test_fit_recovers_the_covariance_of_gaussian_patches():
    patches = center_patches(torch.randn(700, 1, 6, 6, generator=torch.Generator().manual_seed(0)).cumsum(3) / 50)
    mixture = fit_mixture(patches)
    variances = (mixture.log_weights.exp()[..., None] * mixture.variances).sum(1, keepdim=True)
    covariance, expected = (mixture.eigenvectors * variances @ mixture.eigenvectors.mT).sum(0), patches.T.cov()
    assert mixture.log_weights.shape == (1, len(SCALES))
    assert (covariance - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize(
    ("channels", "expected_count"), [([0], 1), ([0, 0, 0], 1), ([0, 2], 2), ([0, 1, 2, 0, 1], 1)], ids=str
)
def test_prior_is_fitted_for_any_channel_count(channels, expected_count):
    images = PHOTO[:, channels]
    mixture = load_or_fit_mixture(lambda limit: [images[..., 32:, :]], 40)
    clean = images[..., :32, :32]
    assert mixture.channel_count == expected_count
    assert compute_error_ratio(Restorer(mixture), clean, add_noise(clean)) < 0.4


def test_constant_source_images_give_a_finite_prior():
    mixture = load_or_fit_mixture(lambda limit: [torch.zeros(1, 1, 8, 8)], 20)
    assert Restorer(mixture)(add_noise(CROPS[:1])).isfinite().all()


def test_fitted_prior_is_cached_by_its_images_at_any_batch_size(monkeypatch, tmp_path):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))
    for images, batch_size, expected_count in (CROPS, 4, 1), (CROPS, 3, 1), (CROPS / 2, 4, 2):
        previous_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
        load_or_fit_mixture(lambda limit, batches=images.split(batch_size): batches, 4)  # noqa: B008
        times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
        assert len(times) == expected_count and previous_times.items() <= times.items()


def test_unsuitable_images_are_rejected():
    with pytest.raises(bench.BenchError, match="3 channels, but the images have 1"):
        restore(CROPS[:, :1])
    with pytest.raises(bench.BenchError, match="at least 6 × 6 pixels, but got 4 × 32"):
        patch_sources.sample_patches(lambda limit: [CROPS[:, :, :4]], 4)
    with pytest.raises(bench.BenchError, match="Pass the mean and std"):
        bench.adapt("patch-prior+bn", build_network(), input_source_images=0)(CROPS * 4 - 2)


@pytest.mark.parametrize(("flips", "flip"), [(True, True), (True, False), (False, True)])
def test_mirrored_image_is_used_only_if_it_keeps_the_label(flips, flip):
    model, images = build_small_model(), add_noise(CROPS[:2, :, :16, :16])
    logits = run_method("patch-prior", model, images, flips=flips, flip=flip, source_images=0).logits
    views = [restore(images), restore(images).flip(3)][: 1 + (flips and flip)]
    torch.testing.assert_close(logits, torch.stack([model(view) for view in views]).mean(0))


def test_mirrored_masks_are_mirrored_back():
    network, images = nn.Conv2d(3, 4, 1), add_noise(CROPS[:1])
    adapter = bench.adapt("patch-prior", network, task="segmentation", flips=True, source_images=0)
    torch.testing.assert_close(adapter(images), network(restore(images)))


def test_composed_method_equals_the_method_on_restored_images():
    composed = bench.adapt("patch-prior+tent", build_network(), lr=0.1, input_source_images=0)
    plain = bench.adapt("tent", build_network(), lr=0.1)
    for images in add_noise(CROPS).split(2):
        torch.testing.assert_close(composed(images), plain(restore(images)))
    torch.testing.assert_close(composed._driver.probe(images), plain._driver.probe(restore(images)))


def test_source_images_are_required_only_if_a_part_reads_them():
    for name, settings in ("patch-prior", {}), ("patch-prior+eata", {"input_source_images": 0}):
        with pytest.raises(bench.BenchError, match="needs source images"):
            bench.adapt(name, build_network(), **settings)


def test_composed_cell_has_the_settings_and_the_code_of_both_parts(workspace):
    def plan_job(name, **settings):
        config = build_sweep_config(**workspace.build_options(name, set={name: settings}))
        load_plugins(config.plugins)
        plan = plan_sweep(config)
        return plan.build_job(plan.cell_specs[0])

    plan_eata = partial(plan_job, "patch-prior+eata", source_images=30)
    jobs = [plan_eata(input_source_images=count) for count in (0, 20, 50)]
    assert [len(job.source_images) for job in jobs] == [30, 30, 50]
    assert len({job.cell.key for job in jobs}) == 3
    job = plan_job("patch-prior+natural", input_source_images=0)
    assert (job.source_images, job.cell.needs, job.cell.state) == (None, [], "episodic")
    assert len({job.cell.method_code, jobs[0].cell.method_code, find_method("natural").compute_code_hash()}) == 3
    with pytest.raises(bench.BenchError, match="tent\\+bn"):
        find_method("tent+bn")


def test_composed_cell_scores_the_restored_images(workspace):
    network, images = build_network().eval(), (add_impulses(CROPS) * 255).byte()
    options = {"models": network, "datasets": TensorDataset(images, torch.arange(4)), "order": "file", "device": "cpu"}
    rows = bench.run(
        methods="natural,patch-prior+natural", set={"patch-prior+natural.input_source_images": 0}, **options
    )
    for method, inputs in ("natural", images / 255), ("patch-prior+natural", restore(images / 255)):
        expected = network(inputs).softmax(1).amax(1).tolist()
        assert rows[rows.method == method].sort_values("sample").confidence.tolist() == pytest.approx(
            expected, abs=1e-5
        )


def test_composed_method_of_the_calling_script_reaches_a_worker(monkeypatch):
    load_plugins()
    monkeypatch.setitem(METHODS, "scripted", METHODS["natural"])  # removes the entry afterwards
    del METHODS["scripted"]
    bench.method("scripted")(lambda model, stream: map(model, stream))
    definitions = pack_definitions(build_sweep_config(methods="patch-prior+scripted"))
    del METHODS["scripted"]
    for definition in definitions:
        pickle.loads(definition)()
    assert find_method("patch-prior+scripted").second.name == "scripted"
