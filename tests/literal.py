"""Each block's equations, written as a user would paste them: the answer that the blocks must match.

Every function takes a block, for its layers only, and an input. The input may be a signal, an image or a
volume. The benchmarks time these too.
"""

import math

import torch
import torch.nn.functional as F

SPACE = {3: (2,), 4: (2, 3), 5: (2, 3, 4)}
LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}
MAX_POOL = {3: F.max_pool1d, 4: F.max_pool2d, 5: F.max_pool3d}
EVERYWHERE = {3: (..., None), 4: (..., None, None), 5: (..., None, None, None)}


def space(x):
    return SPACE[x.ndim]


def everywhere(per_channel, x):
    return per_channel[EVERYWHERE[x.ndim]]


def resize(x, *size):
    return F.interpolate(x, size=size, mode=LINEAR[x.ndim], align_corners=False)


def sigmoid(block, logits):
    return 2 * torch.sigmoid(logits) if block.identity else torch.sigmoid(logits)


def mlp(layers, pooled, x):
    return everywhere(layers.fc2(F.relu(layers.fc1(pooled))), x)


def norm(layer, x):
    training = layer.training and x.numel() > x.shape[1]
    return F.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias, training)


def blend(block, x, y):
    return x + block.blend.alpha * (y - x) if block.identity else y


def mean_and_max(f):
    return torch.cat([f.mean(1, keepdim=True), f.amax(1, keepdim=True)], 1)


def over_windows(statistics, s):
    """The mean of the first channel and the maximum of the second, in each window of side `s`."""
    if statistics.ndim == 4:
        windows = F.pixel_unshuffle(statistics, s)
        return torch.stack([windows[:, : s * s].mean(1), windows[:, s * s :].amax(1)], 1)
    for axis in space(statistics):
        statistics = statistics.unfold(axis, s, s)
    windows = statistics.flatten(statistics.ndim // 2 + 1)
    return torch.stack([windows[:, 0].mean(-1), windows[:, 1].amax(-1)], 1)


def rsam_paths(block, x):
    size, s = x.shape[2:], block.scale
    main = F.relu(block.main.conv(x))
    up = F.relu(block.up.conv(resize(x, *[s * side for side in size])))
    down = F.relu(block.down.conv(resize(x, *[math.ceil(side / s) for side in size])))
    down_statistics = F.interpolate(mean_and_max(down), size=size, mode="nearest")
    return block.restore(
        torch.sigmoid(block.main.mix(mean_and_max(main))) * main
        + torch.sigmoid(block.up.mix(over_windows(mean_and_max(up), s))) * resize(up, *size)
        + torch.sigmoid(block.down.mix(down_statistics)) * resize(down, *size)
    )


def rsam(block, x):
    return x + rsam_paths(block, x) if block.identity else rsam_paths(block, x)


def rcam(block, x):
    main, sub = x, resize(x, *[math.ceil(side / 2) for side in x.shape[2:]])
    for main_conv, sub_conv in zip(block.main, block.sub, strict=True):
        main, sub = F.relu(main_conv(main)), F.relu(sub_conv(sub))
    difference = block.restore(main - resize(sub, *x.shape[2:]))
    return x * sigmoid(block, mlp(block.mlp, difference.mean(space(x)), x))


def rema(block, x):
    if block.order == "rsam_rcam":
        return rcam(block.rcam, rsam(block.rsam, x))
    if block.order == "rcam_rsam":
        return rsam(block.rsam, rcam(block.rcam, x))
    return rsam_paths(block.rsam, x) + rcam(block.rcam, x)


def se(block, x):
    return x * sigmoid(block, mlp(block.mlp, x.mean(space(x)), x))


def cbam(block, x):
    y = x * sigmoid(block, mlp(block.mlp, x.mean(space(x)), x) + mlp(block.mlp, x.amax(space(x)), x))
    statistics = torch.cat([y.amax(1, keepdim=True), y.mean(1, keepdim=True)], 1)
    return y * sigmoid(block, norm(block.norm, block.conv(statistics)))


def ca(block, x):
    if x.ndim == 3:
        return x * sigmoid(block, block.to_columns(F.hardswish(norm(block.norm, block.reduce(x)))))
    if x.ndim == 5:
        strips = torch.cat([x.mean((3, 4)), x.mean((2, 4)), x.mean((2, 3))], 2)[..., None, None]
        slices, rows, columns = F.hardswish(norm(block.norm, block.reduce(strips))).split(x.shape[2:], 2)
        y = x * sigmoid(block, block.to_slices(slices)) * sigmoid(block, block.to_rows(rows)).transpose(2, 3)
        return y * sigmoid(block, block.to_columns(columns)).transpose(2, 4)
    h, w = x.shape[2:]
    strips = torch.cat([x.mean(3), x.mean(2)], 2)[..., None]
    rows, columns = F.hardswish(norm(block.norm, block.reduce(strips))).split([h, w], 2)
    return x * sigmoid(block, block.to_rows(rows)) * sigmoid(block, block.to_columns(columns)).transpose(2, 3)


def bam(block, x):
    channel = block.mlp.fc2(F.prelu(block.mlp.fc1(x.mean(space(x))), block.mlp.act.weight))
    return x * everywhere(sigmoid(block, channel), x) * sigmoid(block, block.conv(x.amax(1, keepdim=True)))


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
    channel = block.fc2(F.relu(norm(block.channel_norm, block.fc1(x.mean(space(x))))))
    spatial = x
    for layer, batch_norm in zip(block.convs, block.norms, strict=True):
        spatial = F.relu(norm(batch_norm, layer(spatial)))
    gate = torch.sigmoid(everywhere(channel, x) + block.to_map(spatial))
    return x * ((0.5 if block.identity else 1) + gate)


def eca(block, x):
    return x * everywhere(sigmoid(block, block.conv(x.mean(space(x))[:, None]))[:, 0], x)


def simam(block, x):
    squares = (x - x.mean(space(x), keepdim=True)) ** 2
    variance = squares.sum(space(x), keepdim=True) / max(math.prod(x.shape[2:]) - 1, 1)
    return blend(block, x, x * torch.sigmoid(squares / (4 * (variance + block.regulariser)) + 0.5))


def pa(block, x):
    return x * sigmoid(block, block.conv(x))


def esa(block, x):
    size = x.shape[2:]
    reduced = block.reduce(x)
    padded = reduced if min(size) >= 15 else F.pad(reduced, [n for side in size[::-1] for n in (0, max(15 - side, 0))])
    coarse = MAX_POOL[x.ndim](block.strided(padded), 7, stride=3)
    coarse = block.coarse[2](F.relu(block.coarse[1](F.relu(block.coarse[0](coarse)))))
    return x * sigmoid(block, block.restore(resize(coarse, *size) + block.fine(reduced)))


def cca(block, x):
    mean = x.mean(space(x), keepdim=True)
    deviation = ((x - mean) ** 2).mean(space(x)).clamp(min=1e-30).sqrt()
    return x * sigmoid(block, mlp(block.mlp, mean.flatten(1) + deviation, x))


def triplet(block, x):
    def branch(plane, order):
        rotated = x.permute(order)
        pooled = torch.cat([rotated.amax(1, keepdim=True), rotated.mean(1, keepdim=True)], 1)
        return (rotated * sigmoid(block, norm(plane.norm, plane.conv(pooled)))).permute(order)

    if x.ndim == 3:
        return (branch(block.spatial, (0, 1, 2)) + branch(block.channel, (0, 2, 1))) / 2
    if x.ndim == 5:
        y = branch(block.spatial, (0, 1, 2, 3, 4)) + branch(block.channel_height_width, (0, 2, 1, 3, 4))
        y = y + branch(block.depth_channel_width, (0, 3, 2, 1, 4))
        return (y + branch(block.depth_height_channel, (0, 4, 2, 3, 1))) / 4
    spatial = branch(block.spatial, (0, 1, 2, 3))
    return (spatial + branch(block.channel_width, (0, 2, 1, 3)) + branch(block.height_channel, (0, 3, 2, 1))) / 3


def gated_by_coordinates(x, layer):
    if x.ndim == 3:
        return x * torch.sigmoid(layer(x))
    if x.ndim == 5:
        strips = layer(torch.cat([x.mean((3, 4)), x.mean((2, 4)), x.mean((2, 3))], 2)[..., None, None])
        slices, rows, columns = torch.sigmoid(strips).split(x.shape[2:], 2)
        return x * slices * rows.transpose(2, 3) * columns.transpose(2, 4)
    rows, columns = layer(torch.cat([x.mean(3), x.mean(2)], 2)[..., None]).split(x.shape[2:], 2)
    return x * torch.sigmoid(rows) * torch.sigmoid(columns).transpose(2, 3)


def ema(block, x):
    n, c, *size = x.shape
    grouped = x.reshape(n * block.groups, c // block.groups, *size)
    gated = gated_by_coordinates(grouped, block.conv1)
    narrow = torch.group_norm(gated, c // block.groups, block.norm.weight, block.norm.bias)
    wide = block.conv3(grouped)
    logits = narrow.mean(space(x)).softmax(1)[:, None] @ wide.flatten(2)
    logits = logits + wide.mean(space(x)).softmax(1)[:, None] @ narrow.flatten(2)
    return (grouped * sigmoid(block, logits).view(-1, 1, *size)).reshape(x.shape)


def gc(block, x):
    weights = block.score(x.permute(0, *space(x), 1)).flatten(1).softmax(1)
    context = (x.flatten(2) @ weights[:, :, None])[:, :, 0]
    return x + everywhere(block.mlp.fc2(F.relu(block.mlp.act[0](block.mlp.fc1(context)))), x)


def lka(block, x):
    return x * block.mix(block.far(block.near(x)))
