"""The experiment of Biau et al.: MLP games of several depths on a logistic law, beside triflow.

python examples/papers/slides.py
"""

import copy
import itertools
import math

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats
from scipy.spatial.distance import jensenshannon
from shared import make_parser, mean_and_error, print_table, run_all
from torch import Tensor, nn

import triflow
from triflow.adversarial import empirical_loss, mlp, non_saturating_loss
from triflow.theory import Logistic

LAW = Logistic(scale=1 / 3)
GENERATOR_DEPTHS, DISCRIMINATOR_DEPTHS = (3, 5), (2, 3, 5)
LEARNING_RATES = (4e-3, 2e-2)
WIDTH, BATCH = 32, 512
# An MLP has no density, so every generator is judged by the mass that it puts into these bins.
EDGES = torch.linspace(-4, 4, 401, dtype=torch.float64)
NOISE = (torch.arange(2**19)[:, None] + 0.5) / 2**19


def bin_masses(values: Tensor) -> np.ndarray:
    bins = torch.bucketize(values.double().flatten(), EDGES)
    return bins.bincount(minlength=len(EDGES) + 1).numpy() / len(bins)


def divergence(masses: np.ndarray) -> float:
    truth = np.diff(LAW.rosenblatt(EDGES).flatten(), prepend=0, append=1)
    return jensenshannon(masses, truth) ** 2


def draw_data(rows: int, seed: int) -> Tensor:
    return LAW.sample(rows, generator=torch.Generator().manual_seed(seed)).float()


def generate(network: nn.Module, noise: Tensor) -> Tensor:
    return network(4 * noise - 2)


def play(depths: tuple[int, int], rate: float, rows: int, steps: int, seed: int) -> dict:
    """A plain GAN with Adam, cosine decay and a moving average of the generator."""
    torch.manual_seed(seed)
    training, validation = draw_data(rows, seed).tensor_split([rows * 9 // 10])
    generator, discriminator = (mlp(1, [WIDTH] * (depth - 1)) for depth in depths)
    averaged = copy.deepcopy(generator)
    optimizers = [
        torch.optim.Adam(player.parameters(), betas=(0.5, 0.99), fused=True)
        for player in (generator, discriminator)
    ]
    for step in range(steps):
        real = training[torch.randint(len(training), (BATCH,))]
        on_fake = discriminator(generate(generator, torch.rand(BATCH, 1)))
        losses = non_saturating_loss(on_fake), -empirical_loss(discriminator(real), on_fake)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward(inputs=optimizer.param_groups[0]["params"], retain_graph=True)
        for optimizer, pace in zip(optimizers, (0.25, 1.0), strict=True):
            optimizer.param_groups[0]["lr"] = (
                rate * pace * math.cos(math.pi / 2 * step / steps) ** 2
            )
            optimizer.step()
        for mean, parameter in zip(averaged.parameters(), generator.parameters(), strict=True):
            mean.data.lerp_(parameter.data, 0.01)
    with torch.no_grad():
        masses = bin_masses(generate(averaged, NOISE))
        judged = discriminator(EDGES[:, None].float()).sigmoid().flatten().numpy()
    return {"masses": masses, "D": judged, "misfit": jensenshannon(masses, bin_masses(validation))}


@torch.no_grad()
def fit_triflow(rows: int, seed: int) -> np.ndarray:
    flow = triflow.fit(draw_data(rows, seed), seed=seed, progress=False)
    return bin_masses(flow.inverse_rosenblatt(NOISE))


def main() -> None:
    parser = make_parser(__doc__, "slides.png", seeds=3)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=4000)
    options = parser.parse_args()
    seeds, size = range(options.seeds), (options.rows, options.steps)
    pairs = list(itertools.product(GENERATOR_DEPTHS, DISCRIMINATOR_DEPTHS))
    cases = [(pair, r, *size, s) for pair in pairs for r in LEARNING_RATES for s in seeds]
    games = run_all(play, cases, options.jobs)
    ours = list(run_all(fit_triflow, [(options.rows, s) for s in seeds], options.jobs).values())

    def tuned(pair: tuple[int, int], seed: int) -> dict:
        runs = [games[(pair, rate, *size, seed)] for rate in LEARNING_RATES]
        return min(runs, key=lambda run: run["misfit"])

    scores = {pair: [divergence(tuned(pair, s)["masses"]) for s in seeds] for pair in pairs}
    our_scores = [divergence(masses) for masses in ours]
    best = min(pairs, key=lambda pair: np.mean(scores[pair]))
    print_table(
        ["JS x 1000", *(f"Discriminator depth {depth}" for depth in DISCRIMINATOR_DEPTHS)],
        [
            [f"Generator depth {g}"]
            + [mean_and_error(1000 * np.array(scores[g, d]), ".2f") for d in DISCRIMINATOR_DEPTHS]
            for g in GENERATOR_DEPTHS
        ],
    )
    print(f"\ntriflow, JS x 1000: {mean_and_error(1000 * np.array(our_scores), '.3f')}")
    print(f"The best MLP game over triflow: {np.mean(scores[best]) / np.mean(our_scores):.1f}")

    figure = Figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplot_mosaic([["bars"] * 3, ["shallow", "best", "triflow"]])
    for place, g in enumerate(GENERATOR_DEPTHS):
        values = np.array([scores[g, d] for d in DISCRIMINATOR_DEPTHS])
        places, errors = np.arange(3) + (place - 0.5) / 4, stats.sem(values, axis=1)
        panels["bars"].bar(places, values.mean(1), 0.24, yerr=errors, label=f"generator depth {g}")
    panels["bars"].bar(3, np.mean(our_scores), 0.24, yerr=stats.sem(our_scores), color="purple")
    names = [f"discriminator depth {depth}" for depth in DISCRIMINATOR_DEPTHS]
    panels["bars"].set_xticks(range(4), [*names, "triflow"])
    panels["bars"].set(yscale="log", ylabel="Jensen-Shannon divergence")
    panels["bars"].legend()
    shown = {
        "shallow": ("generator 3, discriminator 2", tuned((3, 2), 0)),
        "best": (f"generator {best[0]}, discriminator {best[1]}", tuned(best, 0)),
        "triflow": ("triflow", {"masses": ours[0]}),
    }
    for key, (title, run) in shown.items():
        panels[key].stairs(
            run["masses"][1:-1] / np.diff(EDGES), EDGES, fill=True, alpha=0.5, label="generated"
        )
        panels[key].plot(EDGES, LAW.log_prob(EDGES).exp(), "k", linewidth=1, label="true density")
        if "D" in run:
            panels[key].plot(EDGES, run["D"], "r--", label="final discriminator")
        panels[key].set(title=title, xlim=(-3, 3), ylim=(0, 1.2), xlabel="x")
    panels["shallow"].legend(loc="upper left", fontsize=8)
    figure.savefig(options.figure, dpi=100)


if __name__ == "__main__":
    main()
