"""A reference Swin that follows the papers and processes one token at a time."""

import itertools
import math

import torch
import torch.nn.functional as F


def randomize_parameters(module, seed=0):
    """Randomize every parameter: zero norms and constant tables would hide faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("logit_scale"):
                parameter.copy_(2 + noise / 2)
            elif name.endswith("weight") and parameter.ndim > 1:
                parameter.copy_(noise / math.sqrt(parameter[0].numel()))
            else:
                parameter.copy_(noise / 3 + name.endswith("weight"))
    return module


def relative_error(actual, expected):
    difference = (actual.double() - expected.double()).norm()
    return (difference / expected.double().norm().clamp_min(1e-30)).item()


def window_attention(qkv, qkv_bias, bias_table, logit_scale, scale, window, shift):
    """Map (N, H, W, 3C) to (N, H, W, C)."""
    batch, height, width, _ = qkv.shape
    heads = bias_table.shape[1]
    sizes = [math.ceil(side / window) * window for side in (height, width)]

    def roll_token(token):
        return [(coordinate - shift) % size for coordinate, size in zip(token, sizes, strict=True)]

    def get_region(token):
        positions = zip(roll_token(token), sizes, strict=True)
        return [
            (coordinate >= size - window) + (coordinate >= size - shift)
            for coordinate, size in positions
        ]

    def is_real(token):
        return token[0] < height and token[1] < width

    windows = {}
    for token in itertools.product(*map(range, sizes)):
        windows.setdefault(
            tuple(coordinate // window for coordinate in roll_token(token)), []
        ).append(token)

    results = {}
    for members in windows.values():
        rows = [qkv[:, y, x] if is_real((y, x)) else qkv_bias.expand(batch, -1) for y, x in members]
        q, k, v = torch.stack(rows, 1).unflatten(2, (3, heads, -1)).unbind(2)
        if logit_scale is None:
            q = q * scale
        else:
            q, k = F.normalize(q, dim=-1) * logit_scale[:, None], F.normalize(k, dim=-1)
        positions, regions = [roll_token(m) for m in members], [get_region(m) for m in members]
        for i, token in enumerate(members):
            if is_real(token):
                y, x = (coordinate + window - 1 for coordinate in positions[i])
                offsets = [(y - ky) * (2 * window - 1) + x - kx for ky, kx in positions]
                mask = qkv.new_tensor([0 if other == regions[i] else -100 for other in regions])
                logits = (q[:, i, None] * k).sum(-1) + bias_table[offsets] + mask[:, None]
                results[token] = (logits.softmax(1)[..., None] * v).sum(1).flatten(1)
    ordered = [results[token] for token in sorted(results)]
    return torch.stack(ordered, 1).unflatten(1, (height, width))


def backbone(weights, images, architecture, pretrained_windows=None):
    """The stages' outputs, from a dictionary of parameters under our names."""
    window, v2 = architecture.window_size, architecture.version == 2

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def attention(name, x, stage, shift):
        qkv = linear(f"{name}.qkv", x)
        if v2:
            q_bias = weights[f"{name}.q_bias"]
            pad = torch.cat([q_bias, torch.zeros_like(q_bias), weights[f"{name}.v_bias"]])
            offsets = x.new_tensor(list(itertools.product(range(1 - window, window), repeat=2)))
            t = 8 * offsets / ((pretrained_windows[stage] if pretrained_windows else window) - 1)
            hidden = linear(f"{name}.cpb_mlp.0", t.sign() * (1 + t.abs()).log2() / 3).relu()
            table = 16 * linear(f"{name}.cpb_mlp.2", hidden).sigmoid()
            logit_scale = weights[f"{name}.logit_scale"].flatten().clamp(max=math.log(100)).exp()
            attended = window_attention(qkv + pad, pad, table, logit_scale, 1, window, shift)
        else:
            table = weights[f"{name}.relative_position_bias_table"]
            scale = (x.shape[-1] // table.shape[1]) ** -0.5
            pad = weights[f"{name}.qkv.bias"]
            attended = window_attention(qkv, pad, table, None, scale, window, shift)
        return linear(f"{name}.proj", attended)

    def mlp(name, x):
        return linear(f"{name}.layers.1", F.gelu(linear(f"{name}.layers.0.0", x)))

    x = F.pad(images, (0, -images.shape[3] % 4, 0, -images.shape[2] % 4))
    x = F.conv2d(x, *(weights[f"patch_embed.projection.{p}"] for p in ("weight", "bias")), 4)
    x = norm("patch_embed.norm", x.permute(0, 2, 3, 1))
    outputs = []
    for stage, depth in enumerate(architecture.depths):
        for index in range(depth):
            name, shift = f"stages.{stage}.blocks.{index}", index % 2 * (window // 2)
            if v2:
                x = x + norm(f"{name}.norm1", attention(f"{name}.attn.w_msa", x, stage, shift))
                x = x + norm(f"{name}.norm2", mlp(f"{name}.ffn", x))
            else:
                x = x + attention(f"{name}.attn.w_msa", norm(f"{name}.norm1", x), stage, shift)
                x = x + mlp(f"{name}.ffn", norm(f"{name}.norm2", x))
        outputs.append(norm(f"norm{stage}", x).permute(0, 3, 1, 2))
        if stage + 1 < len(architecture.depths):
            name = f"stages.{stage}.downsample"
            x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
            corners = [x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]
            x = torch.stack(corners, -1).flatten(3)  # nn.Unfold's order
            if v2:
                x = norm(f"{name}.norm", linear(f"{name}.reduction", x))
            else:
                x = linear(f"{name}.reduction", norm(f"{name}.norm", x))
    return outputs
