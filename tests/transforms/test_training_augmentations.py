import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import AutoAugment, AutoAugmentPolicy, InterpolationMode
from torchvision.transforms.autoaugment import _apply_op

from bench.transforms.pretext import Pretext
from bench.transforms.training_augmentations import FILL_VALUE, apply_autoaugment, apply_cutout, apply_patch_gaussian


@pytest.mark.parametrize("policy", ["cifar10", "imagenet"])
def test_every_sub_policy_matches_torchvision(policy):
    reference = AutoAugment(AutoAugmentPolicy(policy))
    levels = reference._augmentation_space(10, (64, 64))
    low_resolution = torch.rand(1, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    pixels = (F.interpolate(low_resolution, 64, mode="bilinear") * 255).byte()
    for index, steps in enumerate(reference.policies):
        expected = pixels
        for name, probability, level in steps:
            magnitude = 0.0 if level is None else float(levels[name][0][level])
            expected = (
                _apply_op(expected, name, magnitude, InterpolationMode.NEAREST, [128.0] * 3)
                if probability
                else expected
            )
        errors = [
            (
                apply_autoaugment(
                    pixels / 255, torch.tensor([[(index + 0.5) / 25, 0, first_sign, 0, second_sign]]), policy
                )
                * 255
                - expected
            ).abs()
            for first_sign in (0, 0.9)
            for second_sign in (0, 0.9)
        ]
        # One combination of signs must match. torchvision rounds to uint8 between the operations.
        assert min(error.median() for error in errors) < 3, steps


def test_cutout_and_patch_gaussian_modify_the_expected_area():
    images, center_draws = torch.full((1, 3, 32, 32), 0.25), torch.tensor([[0.5, 0.5, 0.1, 0.5]])
    assert (apply_cutout(images, center_draws) == FILL_VALUE).sum() == 3 * 16 * 16
    assert (apply_cutout(images, center_draws * 0) == FILL_VALUE).sum() == 3 * 8 * 8
    torch.manual_seed(0)
    noise = apply_patch_gaussian(images, center_draws, random_size=False) - images
    assert noise.any(1).sum() == 25 * 25
    assert noise[noise != 0].std() == pytest.approx(0.1, abs=0.01)


def test_two_pretext_tasks_sum_their_losses_and_must_both_be_solved():
    pretext, image = Pretext(("crop", "rotation")), torch.rand(1, 1, 8, 8)
    pose = torch.tensor([2 + 4 * 1])  # The lower left corner, rotated by 90°.
    expected = F.interpolate(image[..., 2:, :6], 8, mode="bilinear").rot90(1, (2, 3))
    torch.testing.assert_close(pretext.transform_images(image, pose), expected)
    logits = torch.eye(8)[[2, 2, 0]] + torch.eye(8)[[5, 4, 5]]
    assert pretext.is_correct(logits, pose.expand(3)).tolist() == [True, False, False]
    torch.testing.assert_close(pretext.compute_loss(torch.zeros(1, 8), pose), 2 * torch.tensor(4.0).log())
