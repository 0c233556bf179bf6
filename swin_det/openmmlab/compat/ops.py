"""The `mmcv._ext` ops that swin-det implements with PyTorch and torchvision, on any device.

The signatures are the compiled module's. mmcv calls them from its own autograd functions, and most
write into tensors that it has allocated. They compute in at least float32, even under autocast.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torchvision
from torch import Tensor
from torchvision.ops import deform_conv2d, sigmoid_focal_loss

from swin_det.openmmlab.compat.extension import MissingOpError
from swin_det.openmmlab.compat.suppression import nms_match, softnms

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
    "nms",
    "nms_match",
    "roi_align_backward",
    "roi_align_forward",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
    "softnms",
]

_AVERAGE_POOLING = 1


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Return the indices of the kept boxes, by descending score. `offset` enlarges each box."""

    def suppress(boxes: Tensor, scores: Tensor) -> Tensor:
        if offset:
            boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
        return torchvision.ops.nms(boxes, scores, iou_threshold)

    return _call_in_float32(suppress, boxes, scores)


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE_POOLING:
        raise MissingOpError("roi_align with pool_mode='max'")

    def pool(features: Tensor, rois: Tensor) -> Tensor:
        return torch.ops.torchvision.roi_align(
            features, rois, spatial_scale, aligned_height, aligned_width, sampling_ratio, aligned
        )

    output.copy_(_call_in_float32(pool, features, rois))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    # mmcv keeps only the input's shape, so autograd cannot recompute this one.
    def compute_gradient(grad_output: Tensor, rois: Tensor) -> Tensor:
        sizes = (aligned_height, aligned_width, *grad_input.shape)
        return torch.ops.torchvision._roi_align_backward(
            grad_output, rois, spatial_scale, *sizes, sampling_ratio, aligned
        )

    grad_input.copy_(_call_in_float32(compute_gradient, grad_output, rois))


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(
        _call_in_float32(partial(_compute_focal_loss, labels, weight, gamma, alpha), logits)
    )


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    compute_loss = partial(_compute_focal_loss, labels, weight, gamma, alpha)
    _write_gradients(compute_loss, [logits], torch.ones_like(logits), [grad_input])


def _compute_focal_loss(
    labels: Tensor, weight: Tensor, gamma: float, alpha: float, logits: Tensor
) -> Tensor:
    """Return the `(N, num_classes)` losses. The label `num_classes` is the background."""
    targets = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    losses = sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha, gamma)
    if weight.numel() == 0:
        return losses
    return losses * torch.cat([weight, weight.new_ones(1)])[labels, None]


def ms_deform_attn_forward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return _call_in_float32(
        partial(_compute_deformable_attention, shapes), value, locations, weights
    ).to(value.dtype)


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    *gradients: Tensor,
    im2col_step: int,
) -> None:
    _write_gradients(
        partial(_compute_deformable_attention, shapes),
        [value, locations, weights],
        grad_output,
        gradients,
    )


def _compute_deformable_attention(
    shapes: Tensor, value: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    # mmcv.ops is itself being imported when this module is.
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    return multi_scale_deformable_attn_pytorch(value, shapes.tolist(), locations, weights)


def deform_conv_forward(
    features: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    *workspaces: Tensor,
    **geometry: int,
) -> None:
    convolve = partial(_compute_deformable_conv, geometry)
    output.copy_(_call_in_float32(convolve, features, offset, weight))


def deform_conv_backward_input(
    features: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    *workspaces: Tensor,
    **geometry: int,
) -> None:
    convolve = partial(_compute_deformable_conv, geometry)
    _write_gradients(convolve, [features, offset, weight], grad_output, [grad_input, grad_offset])


def deform_conv_backward_parameters(
    features: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    *workspaces: Tensor,
    scale: float,
    **geometry: int,
) -> None:
    def convolve(weight: Tensor, features: Tensor, offset: Tensor) -> Tensor:
        return _compute_deformable_conv(geometry, features, offset, weight)

    # mmcv does not pass the weight. The output is linear in it, so any value has the same gradient.
    inputs = [torch.zeros_like(grad_weight), features, offset]
    _write_gradients(convolve, inputs, scale * grad_output, [grad_weight])


def _compute_deformable_conv(
    geometry: Mapping[str, int], features: Tensor, offset: Tensor, weight: Tensor
) -> Tensor:
    return deform_conv2d(
        features,
        offset,
        weight,
        stride=(geometry["dH"], geometry["dW"]),
        padding=(geometry["padH"], geometry["padW"]),
        dilation=(geometry["dilationH"], geometry["dilationW"]),
    )


def modulated_deform_conv_forward(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    **geometry: int,
) -> None:
    convolve = partial(_compute_modulated_conv, geometry, output)
    output.copy_(_call_in_float32(convolve, features, weight, bias, offset, mask))


def modulated_deform_conv_backward(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    *gradients: Tensor,
    **geometry: int,
) -> None:
    *grad_inputs, grad_output = gradients
    convolve = partial(_compute_modulated_conv, geometry, grad_output)
    _write_gradients(convolve, [features, weight, bias, offset, mask], grad_output, grad_inputs)


def _compute_modulated_conv(
    geometry: Mapping[str, int],
    output: Tensor,
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
) -> Tensor:
    return deform_conv2d(
        features,
        _crop_flattened(offset, output),
        weight,
        bias if geometry["with_bias"] else None,
        stride=(geometry["stride_h"], geometry["stride_w"]),
        padding=(geometry["pad_h"], geometry["pad_w"]),
        dilation=(geometry["dilation_h"], geometry["dilation_w"]),
        mask=_crop_flattened(mask, output),
    )


def _crop_flattened(tensor: Tensor, output: Tensor) -> Tensor:
    """Reinterpret the start of each sample's memory with the output's height and width.

    DyHead passes offsets and masks from a finer level than the output's. The compiled op does not
    check their size, and the published weights were trained with what it then reads.
    """
    batch, channels = tensor.shape[:2]
    height, width = output.shape[2:]
    return tensor.flatten(1)[:, : channels * height * width].reshape(batch, channels, height, width)


def _call_in_float32(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return `function(*inputs)`, computed outside autocast in at least float32."""
    dtype = torch.promote_types(inputs[0].dtype, torch.float32)
    with torch.autocast(inputs[0].device.type, enabled=False):
        return function(*(tensor.to(dtype) for tensor in inputs))


def _write_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_output: Tensor,
    grad_buffers: Sequence[Tensor],
) -> None:
    """Recompute `function(*inputs)` and write the gradients of the first inputs to the buffers."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[: len(grad_buffers)]]
    constants = [tensor.detach() for tensor in inputs[len(grad_buffers) :]]
    with torch.enable_grad(), torch.autocast(grad_output.device.type, enabled=False):
        output = _call_in_float32(function, *leaves, *constants)
        gradients = torch.autograd.grad(
            output, leaves, grad_output.to(output.dtype), materialize_grads=True
        )
    for buffer, gradient in zip(grad_buffers, gradients, strict=True):
        buffer.copy_(gradient)
