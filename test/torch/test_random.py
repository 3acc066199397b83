"""PyTorch's random operators, against samples that eager draws."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_support import BUILDS, ROUTES, Function, assert_same, build

import kiln

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COUNT = 4000
DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_like f16": lambda x: torch.rand_like(x, dtype=torch.float16),
    "randn f64": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "randn_like": torch.randn_like,
    "complex randn": lambda x: torch.randn(x.shape, dtype=torch.complex64).abs(),
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint to a size": lambda x: torch.randint(x.shape[0], x.shape, dtype=torch.int32),
    "randint_like": lambda x: torch.randint_like(x, 2, 9),
    "random_": lambda x: torch.empty_like(x, dtype=torch.uint8).random_(),
    "wide randint": lambda x: torch.randint(-(2**63), 2**63 - 1, x.shape),
    "normal": lambda x: torch.normal(x * 3, x + 1),
    "normal of numbers": lambda x: torch.normal(2.0, 0.5, x.shape),
    "normal_": lambda x: x.clone().normal_(1, 3),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "log_normal_": lambda x: x.clone().log_normal_(0.5, 1),
    "exponential_": lambda x: x.clone().exponential_(3),
    "geometric_": lambda x: x.clone().geometric_(0.2),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "beta": lambda x: torch._sample_dirichlet(torch.stack([x + 0.3, x * 4 + 1], 1))[:, 0],
    "bernoulli": lambda x: torch.bernoulli(x * x),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.2) + x.clone().bernoulli_(x) * 2,
    "multinomial": lambda x: torch.multinomial(x[:50], COUNT, True),
    "multinomial without replacement": lambda x: x[1:6].expand(COUNT, 5).multinomial(3)[:, 2],
    "dropout": lambda x: functional.dropout(x, 0.3),
    "alpha_dropout": lambda x: functional.alpha_dropout(x, 0.3, True),
    "rrelu": lambda x: functional.rrelu(-x, training=True),
    "gumbel_softmax": lambda x: functional.gumbel_softmax(torch.stack([x, -x], 1))[:, 0],
    "two draws": lambda x: torch.randn_like(x) - torch.randn_like(x),
}


def draw_all(x):
    return {name: draw(x) for name, draw in DRAWS.items()}


def are_alike(a, b):
    """Kolmogorov and Smirnov's test, which two samples of one source fail once in 100,000."""
    a, b = (x.double().flatten().sort().values for x in (a, b))
    both = torch.cat([a, b])
    gaps = torch.searchsorted(a, both, right=True) - torch.searchsorted(b, both, right=True)
    return gaps.abs().max() < 2.5 * math.sqrt(2 * len(a))


@pytest.mark.parametrize("options", [{"shapes": {"x": ["n"]}}, BUILDS["gpu"]], ids=["cpu", "gpu"])
def test_distributions(options):
    x = torch.linspace(0, 1, COUNT)
    model = kiln.compile(draw_all, (x,), **options)
    first, second, eager = model(x), model(x), draw_all(x)
    for name, expected in eager.items():
        assert (first[name].dtype, first[name].shape) == (expected.dtype, expected.shape), name
        assert are_alike(first[name], expected), name
        assert not torch.equal(first[name], second[name]), name


def test_permutations_are_whole_and_even():
    model = kiln.compile(
        lambda x: torch.randperm(x.shape[0]), (torch.ones(3),), shapes={"x": ["n"]}
    )
    for size in (0, 1, 1000):
        assert model(torch.ones(size)).sort().values.tolist() == [*range(size)]
    orders, counts = torch.stack([model(torch.ones(3)) for _ in range(600)]).unique(
        dim=0, return_counts=True
    )
    assert len(orders) == 6 and counts.min() > 60


@pytest.mark.parametrize("route", ROUTES)
def test_dropout_in_attention(route):
    def attend(x):
        identity, mask = torch.eye(64).expand(1, 2, 64, 64), torch.ones(64, 64) > 0
        return functional.scaled_dot_product_attention(x, x, identity, mask, dropout_p=0.25)

    x = torch.randn(1, 2, 64, 8) / 4
    dropped = build(route, Function(attend).eval(), (x,))(x)
    assert_same(dropped, (x @ x.mT / math.sqrt(8)).softmax(-1) * (dropped != 0) / 0.75)
    assert 0.22 < (dropped == 0).float().mean() < 0.28


def test_each_iteration_draws_afresh():
    def collect(x):
        def step(i, rows):
            return i + 1, torch.cat([rows[1:], torch.rand(1, 4)])

        return torch.while_loop(lambda i, _: i < 3, step, (torch.tensor(0), x))[1]

    x = torch.zeros(3, 4)
    assert len(kiln.compile(collect, (x,))(x).unique()) == 12


def test_manual_seed_fixes_the_backend():
    model, x = build("torch.compile", torch.randn_like, ()), torch.ones(8)

    def run(seed):
        torch.manual_seed(seed)
        return torch.cat([model(x), model(x)])

    first = run(1)
    assert_same(run(1), first)
    assert len(torch.cat([first, run(2)]).unique()) == 32


def test_a_saved_model_keeps_its_seed(tmp_path):
    x, before = torch.ones(8), torch.get_rng_state()
    model = kiln.compile(lambda x: torch.randn_like(x), (x,), shapes={"x": ["n"]}, seed=4)
    first = model(x)
    model.save(tmp_path / "noise.kiln")
    assert_same(kiln.load(tmp_path / "noise.kiln")(x), first)
    assert_same(torch.get_rng_state(), before)


def test_training_mode_is_pointed_out():
    module, x = nn.Sequential(nn.Identity(), nn.Dropout(0.5)), torch.ones(100)
    for source in (module, lambda x: module(x), torch.export.export(module, (x,))):
        with pytest.warns(UserWarning, match=r"training mode, and .*1.* call \.eval\(\)"):
            kiln.compile(source, (x,))
    assert_same(kiln.compile(module.eval(), (x,))(x), x)
    module[1].train()
    assert kiln.compile(module, (x,))(x).unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda x: torch.bernoulli(x), "a probability must be between 0 and 1"),
        (lambda x: torch.normal(x, x), "a standard deviation must not be negative"),
        (lambda x: torch.multinomial(x, 1), "a probability that is negative"),
    ],
)
def test_bad_parameters(draw, message):
    model = kiln.compile(draw, (torch.ones(2),))
    with pytest.raises(kiln.Error, match=message):
        model(torch.tensor([1.0, -1.0]))


def test_a_generator_is_refused():
    generator = torch.Generator()
    with pytest.raises(kiln.Error, match="Generator"):
        kiln.compile(lambda x: x + torch.rand(2, generator=generator), (torch.ones(2),))


class Perturbed(nn.Module):
    def __init__(self, keeps):
        super().__init__()
        self.keeps, self.noise = keeps, None

    def forward(self, x):
        if self.noise is None or not self.keeps:
            self.noise = torch.randn(4)
        return x + self.noise


def test_noise_that_is_drawn_only_once_is_not_drawn_again():
    x = torch.ones(4)
    with pytest.raises(kiln.Error, match=r"each call changes 'self\.noise'"):
        kiln.compile(Perturbed(keeps=True).eval(), (x,))
    model = kiln.compile(Perturbed(keeps=False).eval(), (x,))
    assert not torch.equal(model(x), model(x))
