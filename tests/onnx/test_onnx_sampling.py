"""GridSample, AffineGrid, DeformConv and the pools over regions."""

import numpy as np

import nnkiln


def test_grid_sampling(sketch):
    m = sketch()
    x = m.input(m.normal(2, 4, 4, 5), [2, 4, "height", "width"], "x")
    grid = m.input(m.normal(2, 2, 4, 2) * 1.5)
    m.GridSample(x, grid, mode="nearest", padding_mode="reflection", align_corners=1)
    m.GridSample(x, grid, mode="cubic", padding_mode="border")
    volume = m.AffineGrid(m.random(1, 3, 4), [1, 1, 2, 2, 4])
    m.GridSample(m.random(1, 4, 3, 4, 2), volume, padding_mode="reflection")
    m.check({"x": m.normal(2, 4, 1, 7)})


def test_far_and_undefined_positions_read_no_cell(sketch, tmp_path):
    m = sketch(16)
    grid = np.float32([np.nan, 0, np.inf, 0, 0, -1e30, 3, 0]).reshape(1, 1, 4, 2)
    m.GridSample(m.input(np.full((1, 1, 2, 2), np.inf, np.float32)), m.input(grid), mode="bilinear")
    with nnkiln.load(nnkiln.compile(m.model(), tmp_path / "model.so")) as network:
        np.testing.assert_array_equal(network.run(m.feeds)[0], np.zeros((1, 1, 1, 4)))


def test_deformable_convolution(sketch):
    m = sketch(22)
    window = {"strides": [2, 1], "pads": [1, 0, 0, 1], "dilations": [2, 1]}
    operands = m.random(2, 8, 6, 5), m.normal(6, 4, 2, 3), m.random(2, 24, 3, 4), m.normal(6)
    m.DeformConv(*operands, m.random(2, 12, 3, 4), group=2, offset_group=2, **window)
    m.check()


def test_regions(sketch):
    m = sketch()
    x, points = m.random(2, 4, 8, 9), m.rng.uniform(-3, 22, (7, 2, 2)).astype(np.float32)
    corners = np.sort(points, axis=1).reshape(7, 4)
    rois = m.input(corners, ["regions", 4], "rois")
    images = m.input(np.arange(7) % 2, ["regions"], "images")
    bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    m.RoiAlign(x, rois, images, **bins)
    shifted = {"coordinate_transformation_mode": "output_half_pixel"}
    m.RoiAlign(x, rois, images, mode="max", sampling_ratio=2, **shifted, **bins)
    boxes = np.column_stack([np.arange(7) % 2, points.reshape(7, 4).round()]).astype(np.float32)
    m.MaxRoiPool(x, m.input(boxes), pooled_shape=[3, 2], spatial_scale=0.5)
    m.check({"rois": corners[:1], "images": np.int64([1])})
    m.check_fails({"images": np.arange(7)}, "a batch index is out of range")
    m.check_fails({"rois": np.float32([[0, 0, 1, np.inf]] * 7)}, "the side of a region's bin")
