# mypy: allow-untyped-defs
"""Kernels for max-IoU assignment and non-maximum suppression."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_det.ops.backend import launch_kernel
from swin_det.structures.padded_batch import PADDING_SCORE

PRIORS_PER_PROGRAM = 512
WORD_BITS = tl.constexpr(32)


@triton.jit
def load_boxes(boxes, indices, mask):
    addresses = boxes + indices * 4
    return (
        tl.load(addresses, mask, 0.0),
        tl.load(addresses + 1, mask, 0.0),
        tl.load(addresses + 2, mask, 0.0),
        tl.load(addresses + 3, mask, 0.0),
    )


@triton.jit
def compute_iou(a, b, MIN_UNION: tl.constexpr):
    """Rounded as torch rounds it, if fused multiply-adds are off, so that ties are the same."""
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    overlap = width * height
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap
    return tl.math.div_rn(overlap, tl.maximum(union, MIN_UNION))


@triton.jit(do_not_specialize=["prior_count", "prior_stride", "gt_capacity"])
def assignment_kernel(
    assignments, max_ious, gt_max_ious, priors, is_valid, gt_boxes, gt_counts,
    prior_count, prior_stride, gt_capacity, positive_iou, negative_iou, min_positive_iou,
    BLOCK: tl.constexpr, FINDS_GT_MAX: tl.constexpr,
):  # fmt: skip
    """With FINDS_GT_MAX, only fill `gt_max_ious`, which low-quality matches then read."""
    image = tl.program_id(1).to(tl.int64)
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_range = indices < prior_count
    valid = tl.load(is_valid + image * prior_count + indices, in_range, 0) != 0
    prior = load_boxes(priors + image * prior_stride, indices, in_range)
    max_iou = tl.zeros((BLOCK,), tl.float32)
    best_match = tl.zeros((BLOCK,), tl.int32)
    low_quality_match = tl.zeros((BLOCK,), tl.int32)
    for gt in range(tl.load(gt_counts + image).to(tl.int32)):
        gt_index = image * gt_capacity + gt
        iou = compute_iou(prior, load_boxes(gt_boxes, gt_index, True), 1e-6)
        iou = tl.where(valid, iou, -1.0)
        if FINDS_GT_MAX:
            block_max = tl.max(iou, 0)
            tl.atomic_max(gt_max_ious + gt_index, block_max, block_max > 0, sem="relaxed")
        else:
            best_match = tl.where(iou > max_iou, gt + 1, best_match)
            max_iou = tl.maximum(iou, max_iou)
            if gt_max_ious is not None:
                is_match = (iou == tl.load(gt_max_ious + gt_index)) & (iou >= min_positive_iou)
                low_quality_match = tl.where(is_match, gt + 1, low_quality_match)
    if not FINDS_GT_MAX:
        result = tl.where(max_iou < negative_iou, 0, -1)
        result = tl.where(max_iou >= positive_iou, best_match, result)
        result = tl.where(low_quality_match > 0, low_quality_match, result)
        tl.store(assignments + image * prior_count + indices, tl.where(valid, result, -1), in_range)
        tl.store(max_ious + image * prior_count + indices, max_iou, in_range)


def launch_assignment(
    priors: Tensor,
    is_valid: Tensor,
    gt_boxes: Tensor,
    gt_counts: Tensor,
    thresholds: tuple[float, float, float | None],
) -> tuple[Tensor, Tensor]:
    """The Triton body of `assign_max_iou`."""
    batch_size, prior_count = is_valid.shape
    positive_iou, negative_iou, min_positive_iou = thresholds
    assignments = priors.new_empty(is_valid.shape, dtype=torch.int64)
    max_ious = priors.new_empty(is_valid.shape)
    gt_max_ious = None if min_positive_iou is None else priors.new_zeros(gt_boxes.shape[:2])
    inputs = [x.contiguous() for x in (priors, is_valid, gt_boxes, gt_counts)]
    for finds_gt_max in (False,) if gt_max_ious is None else (True, False):
        launch_kernel(
            assignment_kernel,
            (triton.cdiv(prior_count, PRIORS_PER_PROGRAM), batch_size),
            *(assignments, max_ious, gt_max_ious, *inputs),
            *(prior_count, 4 * prior_count if len(priors) > 1 else 0, gt_boxes.shape[1]),
            *(float(positive_iou), float(negative_iou), float(min_positive_iou or 0)),
            BLOCK=PRIORS_PER_PROGRAM,
            FINDS_GT_MAX=finds_gt_max,
            enable_fp_fusion=False,
        )
    return assignments, max_ious


@triton.jit
def load_ranked_boxes(boxes, labels, sorted_scores, order, start, ranks, box_count):
    """The boxes of those ranks in the group at `start`, their labels, and which are valid."""
    valid = tl.load(sorted_scores + start + ranks, ranks < box_count, -1.0) >= 0
    indices = start + tl.load(order + start + ranks, valid, 0)
    label = tl.zeros_like(indices)
    if labels is not None:
        label = tl.load(labels + indices, valid, 0)
    return load_boxes(boxes, indices, valid), label, valid


@triton.jit(do_not_specialize=["box_count"])
def overlap_kernel(
    overlap_bits, boxes, labels, sorted_scores, order, box_count, iou_threshold,
    WORD_COUNT: tl.constexpr, WORDS_PER_PROGRAM: tl.constexpr,
):  # fmt: skip
    """Set bit j of row i if the box of rank j, which is less than i, overlaps that of rank i."""
    start = tl.program_id(0).to(tl.int64) * box_count
    block, first_word = tl.program_id(1), tl.program_id(2) * WORDS_PER_PROGRAM
    if tl.load(sorted_scores + start + block * WORD_BITS) >= 0:
        rows = block * WORD_BITS + tl.arange(0, WORD_BITS)[:, None]
        bits = tl.arange(0, WORD_BITS)[None, :]
        box, label, valid = load_ranked_boxes(
            boxes, labels, sorted_scores, order, start, rows, box_count
        )
        for word in range(first_word, tl.minimum(first_word + WORDS_PER_PROGRAM, block + 1)):
            columns = word * WORD_BITS + bits
            other, other_label, _ = load_ranked_boxes(
                boxes, labels, sorted_scores, order, start, columns, box_count
            )
            overlaps = compute_iou(box, other, 1e-30) > iou_threshold
            overlaps &= (columns < rows) & (label == other_label)
            packed = tl.sum(overlaps.to(tl.int32) << bits, 1, keep_dims=True)
            tl.store(overlap_bits + (start + rows) * WORD_COUNT + word, packed, valid)


@triton.jit(do_not_specialize=["box_count"])
def suppression_kernel(
    kept_scores, overlap_bits, sorted_scores, order, box_count, WORD_COUNT: tl.constexpr
):
    """One program decides a group's boxes in order of rank, 32 at a time."""
    start = tl.program_id(0).to(tl.int64) * box_count
    bits, words = tl.arange(0, WORD_BITS), tl.arange(0, WORD_COUNT)[None, :]
    first_ranks = words * WORD_BITS
    first_scores = tl.load(sorted_scores + start + first_ranks, first_ranks < box_count, -1.0)
    kept_words = tl.zeros((1, WORD_COUNT), tl.int32)
    for block in range(tl.sum((first_scores >= 0).to(tl.int32))):
        ranks = block * WORD_BITS + bits
        scores = tl.load(sorted_scores + start + ranks, ranks < box_count, -1.0)
        valid = scores >= 0
        rows = overlap_bits + (start + ranks) * WORD_COUNT
        earlier = tl.load(rows[:, None] + words, valid[:, None] & (words < block), 0)
        within = tl.load(rows + block, valid, 0)
        is_candidate = valid & (tl.max(((earlier & kept_words) != 0).to(tl.int32), 1) == 0)
        # Each iteration settles at least one more box, and the fixed point is the greedy result.
        kept = tl.sum(is_candidate.to(tl.int32) << bits, 0)
        previous = kept * 0
        while kept != previous:
            previous = kept
            kept = tl.sum((is_candidate & ((within & kept) == 0)).to(tl.int32) << bits, 0)
        kept_words = tl.where(words == block, kept, kept_words)
        is_kept = ((kept >> bits) & 1) != 0
        tl.store(kept_scores + start + tl.load(order + start + ranks, valid, 0), scores, is_kept)


def launch_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None
) -> Tensor:
    """The Triton body of `suppress_overlaps`."""
    group_count, box_count = scores.shape
    sorted_scores, order = scores.contiguous().sort(descending=True, stable=True)
    block_count = triton.cdiv(box_count, WORD_BITS.value)
    word_count, words_per_program = triton.next_power_of_2(block_count), 8
    overlap_bits = scores.new_empty(group_count, box_count, word_count, dtype=torch.int32)
    launch_kernel(
        overlap_kernel,
        (group_count, block_count, triton.cdiv(block_count, words_per_program)),
        *(overlap_bits, boxes.contiguous(), None if labels is None else labels.contiguous()),
        *(sorted_scores, order, box_count, float(iou_threshold)),
        WORD_COUNT=word_count,
        WORDS_PER_PROGRAM=words_per_program,
        enable_fp_fusion=False,
    )
    kept_scores = torch.full_like(sorted_scores, PADDING_SCORE)
    launch_kernel(
        suppression_kernel,
        (group_count,),
        *(kept_scores, overlap_bits, sorted_scores, order, box_count),
        WORD_COUNT=word_count,
        num_warps=max(word_count // 32, 1),
    )
    return kept_scores
