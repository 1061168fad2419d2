"""How far tiled output is from whole-image output, for a trained checkpoint.

python -m benchmarks.tiling CHECKPOINT FOLDER    # four of the folder's images make one large, varied picture
"""

import sys

import numpy as np

from attnzoo import sr
from attnzoo.sr import metrics
from attnzoo.sr.pairs import find_pairs
from attnzoo.sr.tiling import default_tile

if __name__ == "__main__":
    model = sr.load_model(sys.argv[1])
    crops = [pair.load(1, crop=480)[1] for pair in find_pairs(sys.argv[2], 1)]
    a, b, c, d = [crop for crop in crops if crop.shape == (480, 480, 3)][:4]
    truth = np.vstack([np.hstack(row) for row in ((a, a, b, b), (a, c, b, d), (c, c, d, d))])
    low = sr.downscale(truth, model.scale)
    whole = sr.upscale(model, low, tile=0)
    print(f"Input {low.shape[:2]}, whole: {metrics.score(whole, truth, 'y', model.scale)[0]:.3f} dB")
    for tile in sorted({96, 192, default_tile(model.scale)}):
        tiled = sr.upscale(model, low, tile=tile)
        difference = tiled.astype(float) - whole
        apart = 10 * np.log10(255**2 / max(np.mean(difference**2), 1e-12))
        psnr = metrics.score(tiled, truth, "y", model.scale)[0]
        print(f"tile {tile}: {psnr:.3f} dB; {apart:.1f} dB from whole, at most {abs(difference).max():.0f} levels")
