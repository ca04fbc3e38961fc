"""Bases against PyWavelets and autograd, and multiscale flows against Gaussian truth."""

import numpy as np
import pytest
import pywt
import torch
from helpers import reloaded, same_state, score, scramble, seeded
from scipy import stats

import triflow
from triflow.envelope import Envelope
from triflow.multiscale import Linear, Pixels, Wavelet
from triflow.multiscale.bases import decompose

PLACES = np.arange(16)
WALK = stats.multivariate_normal(cov=0.9 ** abs(PLACES[:, None] - PLACES))


def quick(x, basis="haar", steps=1, **options):
    options |= {"objective": "likelihood", "hidden_features": (16,), "progress": False}
    return triflow.fit_multiscale(x, basis, steps=steps, **options)


@pytest.mark.parametrize("name", ["haar", "db2", "db4"])
def test_a_split_is_pywavelets_transform_and_merge_undoes_it(name):
    x = torch.randn(3, 8, 16, dtype=torch.float64)
    basis = Wavelet((8, 16), name, levels=1)
    coarse, details = basis.split(x, 0)
    smooth, rough = pywt.dwt2(x.numpy(), name, mode="periodization")
    assert np.allclose(2 * coarse, smooth)
    assert np.allclose(2 * details, np.stack(rough, axis=1))
    assert torch.allclose(basis.merge(coarse, details, 0), x)


@pytest.mark.parametrize(
    "basis",
    [Wavelet((16,), "db2"), Wavelet((2, 4, 8), "haar", 2), Linear((2, 3), np.eye(6) + 0.4, (2,))],
    ids=str,
)
def test_the_determinant_is_that_of_the_jacobian(basis):
    def coefficients(x):
        return torch.cat([d.flatten() for _, d in decompose(basis, x.view(1, *basis.shape))])

    x = torch.randn(basis.shape, dtype=torch.float64).flatten()
    jacobian = torch.autograd.functional.jacobian(coefficients, x)
    assert float(basis.log_determinant) == pytest.approx(jacobian.slogdet()[1].item())


@pytest.mark.parametrize(
    ("basis", "limit"),
    [("haar", 0.3), ("db2", 0.3), (3 * np.tril(np.ones((16, 16))), 0.15)],
    ids=["haar", "db2", "matrix"],
)
def test_density_and_samples_match_a_gaussian_process(basis, limit):
    model, test = quick(WALK.rvs(4000, 0), basis, steps=250), WALK.rvs(4000, 1)
    # The untrained wavelet models are over 3 nats short, and after 80 steps over 0.4.
    assert -0.05 < WALK.logpdf(test).mean() - score(model, test) < limit
    assert np.abs(np.cov(model.sample(8000, generator=seeded()).T) - WALK.cov).max() < 0.15


def test_samples_of_images_follow_the_models_density():
    x = torch.randn(300, 8, 8, generator=seeded()).cumsum(1).cumsum(2)
    model = quick(x)
    other = scramble(quick(x), strength=0.003)
    # For draws of p, the mean of q / p is 1 for any density q.
    draws = model.sample(3000, generator=seeded())
    with torch.no_grad():
        ratio = (other(draws) - model(draws)).exp().double().numpy()
    assert 0.05 < ratio.std() < 1
    assert ratio.mean() == pytest.approx(1, abs=4 * ratio.std() / 3000**0.5)


def test_upsampling_keeps_the_coarse_picture_and_varies_the_rest(tmp_path):
    x = torch.randint(256, (40, 2, 16, 16), dtype=torch.uint8)
    model = quick(x)
    coarse = model.coarsen(x[:3], 2)
    assert torch.allclose(coarse, torch.nn.functional.avg_pool2d(x[:3].double(), 4))
    fine = model.upsample(coarse, 2, n=5)
    assert fine.shape == (5, 3, 2, 16, 16)
    assert torch.allclose(model.coarsen(fine, 2), coarse.expand(5, -1, -1, -1, -1))
    assert fine.std(0).mean() > 30
    assert torch.allclose(model.enlarge(coarse, 2)[..., ::4, ::4], coarse)
    assert model.sample(7, level=1).shape == (7, 2, 8, 8)
    assert model.sample(0).shape == (0, 2, 16, 16)

    model.save(tmp_path / "model")
    loaded = triflow.load(tmp_path / "model")
    assert same_state(loaded, model)
    assert torch.equal(loaded.log_prob(x), model.log_prob(x))


@pytest.mark.parametrize(
    ("shape", "basis", "message"),
    [
        ((7, 8), "haar", "multiples of 2, not 7 x 8"),
        ((32, 32, 3), "haar", "channels come before the sides"),
        ((8,), "bior2.2", "orthogonal wavelet"),
        ((4,), np.ones((4, 4)), "singular"),
        ((4,), np.eye(3), r"shape \(4, 4\)"),
    ],
)
def test_a_size_or_basis_that_cannot_work_is_refused(shape, basis, message):
    with pytest.raises(ValueError, match=message):
        quick(torch.randn(20, *shape), basis)


def test_the_probabilities_of_all_small_pictures_sum_to_one_and_match_the_samples():
    x = (torch.randn(400, 2, 3, generator=seeded()).cumsum(2) > 0).to(torch.uint8)
    model = quick(x, Pixels((2, 3), levels=1), steps=40)
    pictures = torch.tensor([*np.ndindex(*[2] * 6)]).view(64, 2, 3)
    with torch.no_grad():
        chances = model.log_prob(pictures).exp().double()
    assert chances.sum() == pytest.approx(1, abs=1e-4)
    codes = model.sample(20_000, generator=seeded()).flatten(1).long() @ 2 ** torch.arange(
        5, -1, -1
    )
    assert (
        stats.chisquare(codes.bincount(minlength=64), 20_000 * chances / chances.sum()).pvalue
        > 0.01
    )


@pytest.mark.parametrize("shape", [(9, 11), (3, 8, 8), (21,)])
def test_pixels_stay_whole_and_in_range_and_keep_the_coarse_picture(shape, tmp_path):
    x = (100 * torch.randn(40, *shape, generator=seeded()).cumsum(-1)).clamp(0, 255).byte()
    model = reloaded(quick(x, "pixels"), tmp_path)
    samples = model.sample(50, generator=seeded())
    assert samples.shape == (50, *shape)
    assert torch.equal(samples, samples.round().clamp(0, 255))
    coarse = model.coarsen(x[:3])
    assert torch.equal(coarse, x[:3, ::2] if len(shape) == 1 else x[:3, ..., ::2, ::2])
    assert torch.equal(model.coarsen(model.upsample(coarse)), coarse)
    assert torch.equal(model.coarsen(model.enlarge(coarse)), coarse)
    assert model.log_prob(x[:2] + 0.5).isneginf().all()


@pytest.mark.parametrize("basis", ["pixels", "haar", np.eye(8)], ids=["pixels", "haar", "matrix"])
def test_every_basis_takes_labels_and_weights(basis, tmp_path):
    rng = np.random.default_rng(0)
    labels, is_marked = rng.choice(["dark", "light"], 600), rng.random(600) < 0.5
    x = 50 + 100 * (labels == "light") + 40 * is_marked + rng.normal(0, 5, (8, 600))
    model = quick(
        x.T.round(), basis, steps=200, context=labels, weights=np.where(is_marked, 1e-3, 1)
    )
    samples = reloaded(model, tmp_path).sample(500, context=["dark", "light"], generator=seeded())
    assert np.allclose(samples.mean((0, 2)), [50, 150], atol=4)
    with pytest.raises(ValueError, match="label 'grey', which is not among"):
        model.sample(1, context="grey")
    with pytest.raises(ValueError, match="context is missing"):
        model.log_prob(x.T)


def test_wavelet_samples_stay_near_the_range_of_discs_on_black():
    rng, (rows, columns) = np.random.default_rng(0), np.indices((16, 16))
    centres, radii = rng.uniform(5, 11, (2, 200, 1, 1)), rng.uniform(2, 5, (200, 1, 1))
    x = 200 * (np.hypot(rows - centres[0], columns - centres[1]) < radii) + rng.random(
        (200, 16, 16)
    )
    samples = quick(x, steps=60).sample(300, generator=seeded())
    assert -50 < samples.min() < samples.max() < 250


def test_the_envelope_is_invertible_and_has_the_slopes_of_autograd():
    envelope = Envelope(0.0, 1.0, 0.1, 0.3)
    x = torch.linspace(-5, 12, 200, dtype=torch.float64, requires_grad=True)
    expanded, log_slopes = envelope.expand(x)
    assert torch.allclose(envelope.contract(expanded), x)
    assert torch.allclose(torch.autograd.grad(expanded.sum(), x)[0].log(), log_slopes)


@pytest.mark.parametrize("basis", ["pixels", "haar"])
def test_diagnose_passes_a_models_own_pictures_and_fails_noise(basis):
    model = quick(WALK.rvs(300, 0), basis, steps=20)
    assert triflow.diagnose(model, model.sample(100, generator=seeded())).passed
    assert triflow.diagnose(model, torch.randn(100, 16, generator=seeded())).retrain
