import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_det.ops.cpu.memory import put_rows, round_row_count, take_rows, transpose_matrix

sides = st.integers(1, 40)
dtypes = st.sampled_from([torch.bfloat16, torch.float32, torch.float64])


@given(sides, sides | sides.map(lambda n: 8 * n), dtypes, st.booleans())
def test_transpose_matrix_is_a_contiguous_transpose(rows, columns, dtype, strided):
    matrix = torch.randn(rows, columns, 1 + strided).to(dtype)[..., 0]
    result = transpose_matrix(matrix)
    assert result.is_contiguous() and torch.equal(result, matrix.T)


@given(sides, sides, st.integers(0, 5), dtypes, dtypes)
def test_put_rows_is_assignment_at_any_width_and_alignment(
    count, columns, offset, dtype, source_dtype
):
    rows = torch.randperm(2 * count)[:count]
    values = torch.randn(offset + count * columns).to(source_dtype)[offset:].view(count, columns)
    values[0, 0] = torch.nan
    actual, expected = torch.zeros(2, 2 * count, columns, dtype=dtype)
    put_rows(actual, rows, values)
    expected[rows] = values.to(dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@given(st.integers(1, 10**7))
def test_a_round_row_count_adds_few_rows_and_stays_as_it_is(rows):
    count = round_row_count(rows)
    assert rows <= count < rows + (2 * rows) ** 0.5
    assert round_row_count(count) == count


@given(sides, st.integers(0, 5))
def test_take_rows_fills_up_with_zeros(count, padding):
    matrix, rows = torch.randn(2 * count, 3), torch.randperm(2 * count)[:count]
    expected = torch.cat([matrix[rows], torch.zeros(padding, 3)])
    assert torch.equal(take_rows(matrix, rows, count + padding), expected)
