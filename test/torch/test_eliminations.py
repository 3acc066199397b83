"""The operators that loop until a matrix is triangular, or a remainder is 0."""

import pytest
import torch
from torch import linalg
from torch_support import BUILDS, ROUTES, assert_same, build, check, check_sizes

import kiln


@pytest.mark.parametrize("options", BUILDS.values(), ids=BUILDS)
def test_general_matrices_of_any_size(options):
    def cases(a, b):
        return a.inverse(), a.det(), linalg.slogdet(a), linalg.solve(a, b)

    def make(batch, n):
        return torch.randn(batch, n, n).double(), torch.randn(1, n, 2).double()

    sizes = [(2, 3), (1, 1), (0, 4), (5, 9)]
    check_sizes(cases, [("batch", "n", "n"), (1, "n", 2)], make, sizes, **options)


def test_triangular_and_positive_definite_matrices():
    def cases(a, b):
        lower, upper = linalg.cholesky(a), linalg.cholesky(a, upper=True)
        right = linalg.solve_triangular(a, b.mT, upper=True, left=False, unitriangular=True)
        return lower, upper, right, b.cholesky_solve(upper, True), lower.cholesky_inverse()

    root = torch.randn(2, 5, 5).double()
    check(cases, root @ root.mT + torch.eye(5), torch.randn(5, 3).double())


@pytest.mark.parametrize("route", ROUTES)
def test_matrices_that_cannot_be_factorised_are_errors(route):
    def cases(a):
        return a.inverse(), linalg.cholesky(a)

    good = torch.tensor([[2.0, 1], [1, 3]])
    model = build(route, cases, (good,))
    for cause, corner in (("singular", 0.5), ("not positive-definite", 0.25)):
        with pytest.raises(kiln.Error, match=cause):
            model(torch.tensor([[2.0, 1], [1, corner]]))
    assert_same(model(good), cases(good))


def test_a_large_matrix_is_left_to_eager():
    with pytest.warns(UserWarning, match="over 64 rows.*runs in eager"):
        assert torch.compile(torch.det, backend="kiln")(torch.eye(65)) == 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8], ids=str)
def test_common_divisors_and_multiples(dtype):
    x = torch.tensor([0, 1, -1, 12, -18, 89, 55, 7540113804746346429, 4660046610375530309]).to(
        dtype
    )
    check(lambda a, b: (a.gcd(b), a.lcm(b)), x[:, None], x)
