"""Each block's equations, written as a user would paste them: the answer that the blocks must match.

Every function takes a block, for its layers only, and an input. The benchmarks time these too.
"""

import math

import torch
import torch.nn.functional as F


def resize(x, *size):
    return F.interpolate(x, size=size, mode="bilinear", align_corners=False)


def sigmoid(block, logits):
    return 2 * torch.sigmoid(logits) if block.identity else torch.sigmoid(logits)


def mlp(layers, pooled):
    return layers.fc2(F.relu(layers.fc1(pooled)))[:, :, None, None]


def norm(layer, x):
    training = layer.training and x.numel() > x.shape[1]
    return F.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias, training)


def blend(block, x, y):
    return x + block.blend.alpha * (y - x) if block.identity else y


def mean_and_max(f):
    return torch.cat([f.mean(1, keepdim=True), f.amax(1, keepdim=True)], 1)


def rsam_paths(block, x):
    (h, w), s = x.shape[2:], block.scale
    main = F.relu(block.main.conv(x))
    up = F.relu(block.up.conv(resize(x, s * h, s * w)))
    down = F.relu(block.down.conv(resize(x, math.ceil(h / s), math.ceil(w / s))))
    windows = F.pixel_unshuffle(mean_and_max(up), s)
    up_statistics = torch.stack([windows[:, : s * s].mean(1), windows[:, s * s :].amax(1)], 1)
    down_statistics = F.interpolate(mean_and_max(down), size=(h, w), mode="nearest")
    return block.restore(
        torch.sigmoid(block.main.mix(mean_and_max(main))) * main
        + torch.sigmoid(block.up.mix(up_statistics)) * resize(up, h, w)
        + torch.sigmoid(block.down.mix(down_statistics)) * resize(down, h, w)
    )


def rsam(block, x):
    return x + rsam_paths(block, x) if block.identity else rsam_paths(block, x)


def rcam(block, x):
    h, w = x.shape[2:]
    main, sub = x, resize(x, math.ceil(h / 2), math.ceil(w / 2))
    for main_conv, sub_conv in zip(block.main, block.sub, strict=True):
        main, sub = F.relu(main_conv(main)), F.relu(sub_conv(sub))
    difference = block.restore(main - resize(sub, h, w))
    return x * sigmoid(block, mlp(block.mlp, difference.mean((2, 3))))


def rema(block, x):
    if block.order == "rsam_rcam":
        return rcam(block.rcam, rsam(block.rsam, x))
    if block.order == "rcam_rsam":
        return rsam(block.rsam, rcam(block.rcam, x))
    return rsam_paths(block.rsam, x) + rcam(block.rcam, x)


def se(block, x):
    return x * sigmoid(block, mlp(block.mlp, x.mean((2, 3))))


def cbam(block, x):
    y = x * sigmoid(block, mlp(block.mlp, x.mean((2, 3))) + mlp(block.mlp, x.amax((2, 3))))
    statistics = torch.cat([y.amax(1, keepdim=True), y.mean(1, keepdim=True)], 1)
    return y * sigmoid(block, norm(block.norm, block.conv(statistics)))


def ca(block, x):
    h, w = x.shape[2:]
    strips = torch.cat([x.mean(3), x.mean(2)], 2)[..., None]
    rows, columns = F.hardswish(norm(block.norm, block.reduce(strips))).split([h, w], 2)
    return x * sigmoid(block, block.to_rows(rows)) * sigmoid(block, block.to_columns(columns)).transpose(2, 3)


def bam(block, x):
    channel = block.mlp.fc2(F.prelu(block.mlp.fc1(x.mean((2, 3))), block.mlp.act.weight))
    return x * sigmoid(block, channel)[:, :, None, None] * sigmoid(block, block.conv(x.amax(1, keepdim=True)))


def csam(block, x):
    y = x if block.mlp is None else se(block, x)
    return y * sigmoid(block, block.conv(mean_and_max(y)))


def ghost(block, x):
    def finish(index, piece):
        return piece if block.norms is None else F.relu(norm(block.norms[index], piece))

    y = finish(0, block.primary(x))
    cheap = [finish(index, layer(y[:, : layer.in_channels])) for index, layer in enumerate(block.cheap, 1)]
    return blend(block, x, torch.cat([y, *cheap], 1))


def bottleneck_am(block, x):
    channel = block.fc2(F.relu(norm(block.channel_norm, block.fc1(x.mean((2, 3))))))
    spatial = x
    for layer, batch_norm in zip(block.convs, block.norms, strict=True):
        spatial = F.relu(norm(batch_norm, layer(spatial)))
    gate = torch.sigmoid(channel[:, :, None, None] + block.to_map(spatial))
    return x * ((0.5 if block.identity else 1) + gate)


def eca(block, x):
    return x * sigmoid(block, block.conv(x.mean((2, 3))[:, None]))[:, 0, :, None, None]


def simam(block, x):
    squares = (x - x.mean((2, 3), keepdim=True)) ** 2
    variance = squares.sum((2, 3), keepdim=True) / max(x.shape[2] * x.shape[3] - 1, 1)
    return blend(block, x, x * torch.sigmoid(squares / (4 * (variance + block.regulariser)) + 0.5))


def pa(block, x):
    return x * sigmoid(block, block.conv(x))


def esa(block, x):
    h, w = x.shape[2:]
    reduced = block.reduce(x)
    padded = reduced if min(h, w) >= 15 else F.pad(reduced, (0, max(15 - w, 0), 0, max(15 - h, 0)))
    coarse = F.max_pool2d(block.strided(padded), 7, stride=3)
    coarse = block.coarse[2](F.relu(block.coarse[1](F.relu(block.coarse[0](coarse)))))
    return x * sigmoid(block, block.restore(resize(coarse, h, w) + block.fine(reduced)))


def cca(block, x):
    mean = x.mean((2, 3), keepdim=True)
    deviation = ((x - mean) ** 2).mean((2, 3)).clamp(min=1e-30).sqrt()
    return x * sigmoid(block, mlp(block.mlp, mean.flatten(1) + deviation))


def triplet(block, x):
    def branch(plane, order):
        rotated = x.permute(order)
        pooled = torch.cat([rotated.amax(1, keepdim=True), rotated.mean(1, keepdim=True)], 1)
        return (rotated * sigmoid(block, norm(plane.norm, plane.conv(pooled)))).permute(order)

    spatial = branch(block.spatial, (0, 1, 2, 3))
    return (spatial + branch(block.channel_width, (0, 2, 1, 3)) + branch(block.height_channel, (0, 3, 2, 1))) / 3


def ema(block, x):
    n, c, h, w = x.shape
    grouped = x.reshape(n * block.groups, c // block.groups, h, w)
    strips = block.conv1(torch.cat([grouped.mean(3), grouped.mean(2)], 2)[..., None])
    rows, columns = strips.split([h, w], 2)
    gated = grouped * torch.sigmoid(rows) * torch.sigmoid(columns).transpose(2, 3)
    narrow = torch.group_norm(gated, c // block.groups, block.norm.weight, block.norm.bias)
    wide = block.conv3(grouped)
    logits = narrow.mean((2, 3)).softmax(1)[:, None] @ wide.flatten(2)
    logits = logits + wide.mean((2, 3)).softmax(1)[:, None] @ narrow.flatten(2)
    return (grouped * sigmoid(block, logits).view(-1, 1, h, w)).reshape(x.shape)


def gc(block, x):
    weights = block.score(x.permute(0, 2, 3, 1)).flatten(1).softmax(1)
    context = (x.flatten(2) @ weights[:, :, None])[:, :, 0]
    return x + block.mlp.fc2(F.relu(block.mlp.act[0](block.mlp.fc1(context))))[:, :, None, None]


def lka(block, x):
    return x * block.mix(block.far(block.near(x)))
